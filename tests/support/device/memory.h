// The test device's memory is the host's. An opaque device hands out addresses that fault when the host reads them.
#pragma once

#include <cstdint>

#ifdef OPAQUE
constexpr std::uintptr_t kAddressTag = std::uintptr_t(1) << 54;
#else
constexpr std::uintptr_t kAddressTag = 0;
#endif

template <class T>
T* to_device_address(T* host) {
    return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(host) | kAddressTag);
}

template <class T>
T* to_host_address(T* device) {
    return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(device) & ~kAddressTag);
}
