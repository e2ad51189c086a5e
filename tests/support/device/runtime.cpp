// A plug-in device with two cards, against Paddle's device ABI. It has the name of its library's file.
#include <cstdlib>
#include <cstring>

#include "memory.h"
#include "paddle/phi/backends/device_ext.h"

namespace {

constexpr size_t kCards = 2;
thread_local int current_card = 0;

const auto nothing_to_do = [](auto...) { return C_SUCCESS; };
const auto wait_for_stream = [](auto...) { return stream.finish(), C_SUCCESS; };

C_Status allocate(const C_Device, void** address, size_t bytes) {
    void* memory = std::malloc(bytes);
    if (!memory) return C_FAILED;
    // All ones is NaN in every float format, so that reading what was never written shows.
    std::memset(memory, 0xff, bytes);
    *address = to_device_address(memory);
    return C_SUCCESS;
}

C_Status release(const C_Device, void* address, size_t) {
    stream.finish();
    std::free(to_host_address(address));
    return C_SUCCESS;
}

C_Status copy(const C_Device, void* target, const void* source, size_t bytes) {
    std::memcpy(to_host_address(target), to_host_address(source), bytes);
    return C_SUCCESS;
}

void describe_cards(C_DeviceInterface& device) {
    device.set_device = [](const C_Device card) { return current_card = card->id, C_SUCCESS; };
    device.get_device = [](const C_Device card) { return card->id = current_card, C_SUCCESS; };
    device.get_device_count = [](size_t* count) { return *count = kCards, C_SUCCESS; };
    device.get_device_list = [](size_t* cards) {
        for (size_t card = 0; card < kCards; ++card) cards[card] = card;
        return C_SUCCESS;
    };
}

void describe_memory(C_DeviceInterface& device) {
    device.device_memory_allocate = allocate;
    device.device_memory_deallocate = release;
    device.memory_copy_d2h = copy;
    device.memory_copy_h2d = [](auto... arguments) { return stream.finish(), copy(arguments...); };
    device.memory_copy_d2d = device.memory_copy_h2d;
    device.memory_copy_p2p = [](const C_Device card, const C_Device, void* target, const void* source, size_t bytes) {
        return copy(card, target, source, bytes);
    };
    device.device_memory_set = [](const C_Device, void* target, unsigned char value, size_t bytes) {
        return std::memset(to_host_address(target), value, bytes), C_SUCCESS;
    };
    device.device_memory_stats = [](const C_Device, size_t* total, size_t* free) {
        return *total = *free = size_t(8) << 30, C_SUCCESS;
    };
    device.device_min_chunk_size = [](const C_Device, size_t* bytes) { return *bytes = 256, C_SUCCESS; };
}

void describe_streams(C_DeviceInterface& device) {
    device.create_stream = nothing_to_do;
    device.destroy_stream = nothing_to_do;
    device.synchronize_stream = wait_for_stream;
    device.stream_wait_event = nothing_to_do;
    device.create_event = nothing_to_do;
    device.record_event = nothing_to_do;
    device.destroy_event = nothing_to_do;
    device.synchronize_event = wait_for_stream;
    device.synchronize_device = wait_for_stream;
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
    PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
    params->device_type = const_cast<char*>(device_name.c_str());
    params->sub_device_type = const_cast<char*>("test");
    C_DeviceInterface& device = *params->interface;
    device = {};
    device.size = sizeof device;
    describe_cards(device);
    describe_memory(device);
    describe_streams(device);
}
