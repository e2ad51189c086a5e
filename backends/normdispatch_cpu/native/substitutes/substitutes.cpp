#include "substitutes.h"

#include "buffer_pool.h"

namespace nd {

substitute::Offer& offer() {
    // From this size on, malloc tends to hand freed pages back to the system, and faulting them in again is slow.
    constexpr Index least_pooled_bytes = 256 << 10;
    const auto allocate = [](Index bytes, void** data) -> void* {
        auto* buffer = new Buffer(bytes);
        return *data = buffer->data(), buffer;
    };
    static substitute::Offer all{nullptr, least_pooled_bytes, allocate,
                                 [](void* owner) { delete static_cast<Buffer*>(owner); }};
    return all;
}

Offered::Offered(const char* name, const char* signature, std::uint32_t types, bool (*run)(Request&),
                 std::uint32_t in_place)
    : Substitute{name, signature, types, in_place, run, offer().first} {
    offer().first = this;
}

bool are_alike(const Request& request, int count) {
    const Type type = request.inputs[0].type;
    for (int i = 0; i < count; ++i) {
        if (!request.inputs[i].data || request.inputs[i].type != type) return false;
    }
    for (int i = 0; i < request.output_count; ++i) {
        const Array& output = request.outputs[i];
        if (output.is_present && (output.type != type || output.size <= 0)) return false;
    }
    return true;
}

}  // namespace nd
