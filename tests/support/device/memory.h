// The test device's memory is the host's. An opaque device hands out addresses that fault when the host reads them.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "identity.h"

constexpr std::uintptr_t kAddressTag = std::uintptr_t(1) << 54;

template <class T>
static T* to_device_address(T* host) {
    return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(host) | (is_opaque ? kAddressTag : 0));
}

template <class T>
T* to_host_address(T* device) {
    return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(device) & ~kAddressTag);
}

// An asynchronous kernel's results reach their memory only when the stream is waited for, or goes on to other work.
inline struct Stream {
    void* target;
    std::vector<char> bytes;

    void hold_back(void* results, size_t size) {
        bytes.assign(static_cast<char*>(results), static_cast<char*>(results) + size);
        std::memset(target = results, 0xff, size);
    }

    void finish() {
        if (target) std::memcpy(target, bytes.data(), bytes.size()), target = nullptr;
    }
} stream;
