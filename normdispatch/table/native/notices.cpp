#include "notices.h"

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "watch.h"

namespace nd::table {
namespace {

constexpr size_t kMostShapesShown = 6;
constexpr int kFatalSignals[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};

struct Node {
    Notice notice;
    Node* earlier;
};

std::atomic<Node*> latest{nullptr};
struct sigaction earlier_actions[NSIG];

void on_fatal_signal(int number, siginfo_t* information, void*) {
    Posting::mark_as_crashed();
    if (const Entry* entry = std::exchange(running, nullptr)) {
        [[maybe_unused]] const auto written = write(STDERR_FILENO, entry->last_words.data(), entry->last_words.size());
    }
    sigaction(number, &earlier_actions[number], nullptr);
    // A fault happens again when this returns, and then reaches the earlier handler. A signal that was sent does not.
    if (information->si_code <= 0) raise(number);
}

}  // namespace

void add_notice(Notice notice) {
    auto* node = new Node{std::move(notice), latest};
    while (!latest.compare_exchange_weak(node->earlier, node)) {
    }
    if (const auto tell = on_notice.load()) tell();
}

std::vector<Notice> take_notices() {
    std::vector<Notice> notices;
    for (Node* node = latest.exchange(nullptr); node; delete std::exchange(node, node->earlier)) {
        notices.push_back(std::move(node->notice));
    }
    std::reverse(notices.begin(), notices.end());
    return notices;
}

std::string describe(const Entry& entry, const Tensors& call) {
    std::ostringstream text;
    text << phi::DataTypeToString(entry.dtype());
    size_t shown = 0;
    for (const Tensor* input : call.inputs) {
        if (input && shown++ < kMostShapesShown) text << (shown > 1 ? ", [" : " [") << input->dims() << "]";
    }
    const std::string place = call.context->GetPlace().DebugString();  // This is "Place(npu:0)".
    text << (shown > kMostShapesShown ? ", ... on " : " on ") << place.substr(6, place.size() - 7);
    return text.str();
}

void watch_for_crashes(bool only_if_unhandled) {
    struct sigaction ours = {}, current;
    ours.sa_sigaction = on_fatal_signal, ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (const int number : kFatalSignals) {
        sigaction(number, nullptr, &current);
        if (current.sa_sigaction == on_fatal_signal || (only_if_unhandled && current.sa_handler != SIG_DFL)) continue;
        earlier_actions[number] = current;
        sigaction(number, &ours, nullptr);
    }
}

}  // namespace nd::table
