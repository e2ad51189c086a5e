#include "watch.h"

#include <unistd.h>

#include <cstring>
#include <sstream>

namespace nd::table {
namespace {

thread_local char* posted __attribute__((tls_model("initial-exec"))) = nullptr;

// The first slot counts those that are taken. A forked child needs one of its own.
char* own_slot() {
    thread_local pid_t owner = 0;
    thread_local char* slot = nullptr;
    if (std::exchange(owner, getpid()) != getpid()) {
        const size_t index = __atomic_fetch_add(reinterpret_cast<uint32_t*>(watch.board), 1, __ATOMIC_RELAXED);
        slot = watch.board + (1 + index % (watch.slots - 1)) * watch.slot_bytes;
    }
    return slot;
}

}  // namespace

std::string spelt_out(const Entry& entry, const Call& call) {
    std::ostringstream text;
    const std::string place = call.context->GetPlace().DebugString();  // This is "Place(npu:0)".
    text << "{\"name\":" << json_string(entry.name)
         << ",\"dtype\":" << json_string(phi::DataTypeToString(entry.dtype()))
         << ",\"device\":" << json_string(place.substr(6, place.size() - 7)) << ",\"inputs\":[";
    for (size_t parameter = 0, i = 0; parameter < call.input_ends.size(); ++parameter) {
        const Parameter kind = entry.signature.inputs[parameter];
        const size_t first = i, end = call.input_ends[parameter];
        const bool is_list = kind == Parameter::kList || (kind == Parameter::kOptionalList && call.inputs[first]);
        text << (parameter ? "," : "") << (is_list ? "[" : "");
        for (; i < end; ++i) {
            const Tensor* it = call.inputs[i];
            text << (i > first ? "," : "");
            if (!it) text << "null";
            else
                text << "{\"shape\":[" << it->dims()
                     << "],\"dtype\":" << json_string(phi::DataTypeToString(it->dtype())) << "}";
        }
        text << (is_list ? "]" : first == end ? "null" : "");
    }
    text << "],\"attributes\":" << call.attributes_as_json() << "}";
    return text.str();
}

// A slot has a letter for its state, and then the process, a count of its calls, and the call, with spaces between
// them.
Posting::Posting(const Entry& entry, const Call& call) {
    if (!watch.board || posted) return;
    static std::atomic<uint64_t> count{0};
    const std::string text = " " + std::to_string(getpid()) + " " + std::to_string(++count) + " ",
                      spelt = spelt_out(entry, call);
    const bool fits = text.size() + spelt.size() + 2 <= watch.slot_bytes;
    posted = slot_ = own_slot();
    std::strcpy(slot_ + 1, (text + (fits ? spelt : "{\"name\":" + json_string(entry.name) + "}")).c_str());
    __atomic_store_n(slot_, 'r', __ATOMIC_RELEASE);
}

Posting::~Posting() {
    if (slot_) *std::exchange(posted, nullptr) = 0;
}

void Posting::mark_as_crashed() {
    if (posted) *posted = '!';
}

}  // namespace nd::table
