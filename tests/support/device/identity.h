// One build serves every device, since a copy of the library learns what it is as it loads.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <string>

// Unnamed, so that copies which are loaded side by side share nothing.
namespace {

std::string name_of_this_library() {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(name_of_this_library), &library);
    const std::string path = library.dli_fname, file = path.substr(path.rfind('/') + 1);
    return file.substr(0, file.find('.'));
}

std::string variable(const char* name) {
    const char* value = std::getenv(name);
    return value ? value : "";
}

const std::string device_name = name_of_this_library();
const bool is_opaque = variable("TEST_DEVICE_OPAQUE") == "1";
// Such a device is sound, but works asynchronously, rounds a product's operands as TF32 does, and sums in float32.
const bool is_unlike_a_cpu = variable("TEST_DEVICE_UNLIKE_A_CPU") == "1";

}  // namespace
