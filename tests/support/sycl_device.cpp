// A Paddle device over real SYCL queues and USM device memory. Card 0's queues are in order, and card 1's are not.
// TEST_SYCL_NAME names it, and with TEST_SYCL_DECLARED it tells normdispatch-sycl what it is.
#include <chrono>
#include <cstdlib>
#include <list>
#include <mutex>
#include <sycl/sycl.hpp>
#include <thread>

#include "paddle/phi/backends/device_ext.h"

namespace {

constexpr size_t kCards = 2;
thread_local int current_card = 0;

// Never destroyed, since Paddle frees memory after static objects have gone.
struct Runtime {
    sycl::queue copies{sycl::default_selector_v};
    std::list<sycl::queue> streams;
    std::mutex lock;
};

Runtime& runtime() {
    static Runtime* const instance = new Runtime;
    return *instance;
}

sycl::queue& queue_of(C_Stream stream) { return *reinterpret_cast<sycl::queue*>(stream); }
sycl::event& event_of(C_Event event) { return *reinterpret_cast<sycl::event*>(event); }

C_Status wait_for_all(const C_Device) {
    const std::lock_guard<std::mutex> held(runtime().lock);
    for (sycl::queue& stream : runtime().streams) stream.wait();
    return C_SUCCESS;
}

C_Status copy(const C_Device card, void* target, const void* source, size_t bytes) {
    wait_for_all(card);
    return runtime().copies.memcpy(target, source, bytes).wait(), C_SUCCESS;
}

void describe_memory(C_DeviceInterface& device) {
    device.device_memory_allocate = [](const C_Device, void** address, size_t bytes) {
        *address = sycl::aligned_alloc_device(64, bytes, runtime().copies);
        // All ones is NaN in every float format, so that reading what was never written shows.
        if (*address) runtime().copies.memset(*address, 0xff, bytes).wait();
        return *address ? C_SUCCESS : C_FAILED;
    };
    device.device_memory_deallocate = [](const C_Device, void*, size_t) { return C_SUCCESS; };  // only at exit
    device.memory_copy_h2d = device.memory_copy_d2h = device.memory_copy_d2d = copy;
    device.memory_copy_p2p = [](const C_Device card, const C_Device, void* target, const void* source, size_t bytes) {
        return copy(card, target, source, bytes);
    };
    device.device_memory_set = [](const C_Device card, void* target, unsigned char value, size_t bytes) {
        return wait_for_all(card), runtime().copies.memset(target, value, bytes).wait(), C_SUCCESS;
    };
    device.device_memory_stats = [](const C_Device, size_t* total, size_t* free) {
        return *total = *free = size_t(16) << 30, C_SUCCESS;
    };
    device.device_min_chunk_size = [](const C_Device, size_t* bytes) { return *bytes = 256, C_SUCCESS; };
}

void describe_streams(C_DeviceInterface& device) {
    device.create_stream = [](const C_Device card, C_Stream* stream) {
        const std::lock_guard<std::mutex> held(runtime().lock);
        const auto order =
            card->id == 0 ? sycl::property_list{sycl::property::queue::in_order()} : sycl::property_list{};
        const sycl::queue& copies = runtime().copies;
        *stream = reinterpret_cast<C_Stream>(
            &runtime().streams.emplace_back(copies.get_context(), copies.get_device(), order));
        return C_SUCCESS;
    };
    device.destroy_stream = [](const C_Device, C_Stream) { return C_SUCCESS; };
    device.synchronize_stream = [](const C_Device, C_Stream stream) { return queue_of(stream).wait(), C_SUCCESS; };
    device.synchronize_device = wait_for_all;
    device.create_event = [](const C_Device, C_Event* event) {
        return *event = reinterpret_cast<C_Event>(new sycl::event), C_SUCCESS;
    };
    device.record_event = [](const C_Device, C_Stream stream, C_Event event) {
        return event_of(event) = queue_of(stream).ext_oneapi_submit_barrier(), C_SUCCESS;
    };
    device.stream_wait_event = [](const C_Device, C_Stream stream, C_Event event) {
        return queue_of(stream).ext_oneapi_submit_barrier({event_of(event)}), C_SUCCESS;
    };
    device.synchronize_event = [](const C_Device, C_Event event) { return event_of(event).wait(), C_SUCCESS; };
    device.destroy_event = [](const C_Device, C_Event event) { return delete &event_of(event), C_SUCCESS; };
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
    PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
    params->device_type = std::getenv("TEST_SYCL_NAME");
    params->sub_device_type = const_cast<char*>("test");
    C_DeviceInterface& device = *params->interface;
    device = {};
    device.size = sizeof device;
    device.set_device = [](const C_Device card) { return current_card = card->id, C_SUCCESS; };
    device.get_device = [](const C_Device card) { return card->id = current_card, C_SUCCESS; };
    device.get_device_count = [](size_t* count) { return *count = kCards, C_SUCCESS; };
    device.get_device_list = [](size_t* cards) { return cards[0] = 0, cards[1] = 1, C_SUCCESS; };
    describe_memory(device);
    describe_streams(device);
}

extern "C" const char* normdispatch_sycl_device() {
    return std::getenv("TEST_SYCL_DECLARED") ? std::getenv("TEST_SYCL_NAME") : nullptr;
}

// These stand for Paddle's own asynchronous work before and after a kernel. None waits for anything else.
namespace {
std::atomic<bool> is_released;
}

extern "C" void copy_when_released(sycl::queue* queue, void* target, const void* source, size_t bytes) {
    is_released = false;
    const sycl::event held = queue->submit([](sycl::handler& handler) {
        handler.host_task([] {
            while (!is_released) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        });
    });
    queue->memcpy(target, source, bytes, held);
}

extern "C" void release() { is_released = true; }

extern "C" void copy_on_another_queue(void* target, const void* source, size_t bytes) {
    runtime().copies.memcpy(target, source, bytes).wait();
}

extern "C" void copy_then_release(sycl::queue* queue, char* target, const char* source, size_t bytes) {
    // A kernel, since DPC++ lets a memcpy overtake a barrier that a host task holds back.
    queue->parallel_for(bytes, [=](sycl::id<1> i) { target[i] = source[i]; });
    std::this_thread::sleep_for(std::chrono::milliseconds(200));  // time for work that is out of order to show it
    is_released = true;
}
