// The test device's memory is the host's. An opaque device hands out addresses that fault when the host reads them.
#pragma once

#include <cstdint>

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
