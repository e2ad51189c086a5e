// A stand-in for libcuda.so.1, with two cards whose memory is the host's. A launch has finished when it returns.
#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "blocks.h"

// What tests may set, through ctypes.
extern "C" {
shim::Schedule shim_schedule;
int shim_init_status, shim_launch_status, shim_is_capturing, shim_version = 13000;
}

namespace {

enum Status {
    kSuccess = 0,
    kInvalidValue = 1,
    kNotInitialised = 3,
    kInvalidDevice = 101,
    kInvalidImage = 200,
    kInvalidContext = 201,
    kInvalidHandle = 400,
    kNotFound = 500,
    kLaunchFailed = 719,
    kNotSupported = 801,
    kCaptureUnsupported = 900,
};
enum Attribute { kMultiprocessors = 16, kMajor = 75, kMinor = 76 };
constexpr int kRelaxedCapture = 2;

struct Card {
    int index, multiprocessors, major, minor;
};

struct Module {
    Card* card;
    std::string image;
};

struct Function {
    Card* card;
    const shim::Kernel* kernel;
};

// The second is so small that blocks take many rows in turn.
Card cards[] = {{0, 132, 9, 0}, {1, 1, 8, 0}};
bool is_initialised;
thread_local std::vector<Card*> contexts;
thread_local int capture_mode;
std::recursive_mutex lock;
std::string events;

Card* current() { return contexts.empty() ? nullptr : contexts.back(); }

int record(const std::string& event, int status = kSuccess) {
    const std::lock_guard guard(lock);
    events += event + "\n";
    return status;
}

const shim::Library& library() {
    static const void* found = dlsym(dlopen("libkernels.so", RTLD_NOW), "shim_library");
    return *static_cast<const shim::Library*>(found);
}

const shim::Kernel* find_kernel(const char* name) {
    for (const shim::Kernel* kernel = library().kernels; kernel->name; ++kernel) {
        if (!std::strcmp(kernel->name, name)) return kernel;
    }
    return nullptr;
}

int check_device(int device) {
    return !is_initialised ? kNotInitialised : device < 0 || device > 1 ? kInvalidDevice : kSuccess;
}

int init(unsigned flags) {
    is_initialised = !flags && !shim_init_status;
    return flags ? kInvalidValue : shim_init_status;
}

int get_version(int* version) { return *version = shim_version, kSuccess; }
int get_device(int* device, int index) { return *device = index, check_device(index); }

int get_attribute(int* value, int attribute, int device) {
    if (const int status = check_device(device)) return status;
    if (attribute != kMultiprocessors && attribute != kMajor && attribute != kMinor) return kInvalidValue;
    const Card& card = cards[device];
    *value = attribute == kMultiprocessors ? card.multiprocessors : attribute == kMajor ? card.major : card.minor;
    return kSuccess;
}

int retain_context(Card** context, int device) {
    if (const int status = check_device(device)) return status;
    return *context = &cards[device], kSuccess;
}

int get_context(Card** context) { return *context = current(), is_initialised ? kSuccess : kNotInitialised; }

int push_context(Card* context) {
    if (context != &cards[0] && context != &cards[1]) return kInvalidContext;
    return contexts.push_back(context), kSuccess;
}

int pop_context(Card** context) {
    if (!current()) return kInvalidContext;
    return *context = current(), contexts.pop_back(), kSuccess;
}

int exchange_capture_mode(int* mode) { return std::swap(*mode, capture_mode), kSuccess; }

// A cubin, which ends with its tables of headers, or PTX.
int load_module(Module** module, const char* image) {
    if (!current()) return kInvalidContext;
    if (shim_is_capturing && capture_mode != kRelaxedCapture) return kCaptureUnsupported;
    size_t size = std::strlen(image);
    const bool is_cubin = !std::strncmp(image, ELFMAG, SELFMAG);
    if (is_cubin) {
        Elf64_Ehdr header;
        std::memcpy(&header, image, sizeof header);
        if (header.e_machine != EM_CUDA) return kInvalidImage;
        size = header.e_shoff + header.e_shnum * header.e_shentsize;
    } else if (!std::strstr(image, ".entry")) {
        return kInvalidImage;
    }
    *module = new Module{current(), {image, size}};
    return record("load " + std::string(is_cubin ? "cubin " : "ptx ") + std::to_string(current()->index));
}

int get_function(Function** function, Module* module, const char* name) {
    if (module->card != current()) return current() ? kInvalidHandle : kInvalidContext;
    if (module->image.find(name) == std::string::npos || !find_kernel(name)) return kNotFound;
    return *function = new Function{module->card, find_kernel(name)}, kSuccess;
}

int launch(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y, unsigned z,
           unsigned shared_bytes, void* stream, void** parameters, void** extra) {
    if (function->card != current()) return current() ? kInvalidHandle : kInvalidContext;
    const double threads = double(x) * y * z;
    if (threads < 1 || threads > library().most_threads || z > 64) return kInvalidValue;
    if (!grid_x || !grid_y || !grid_z || grid_x > 0x7fffffffu || std::max(grid_y, grid_z) > 65535) return kInvalidValue;
    if (shared_bytes || extra || !parameters) return kInvalidValue;
    if (shim_launch_status) return shim_launch_status;

    // The parameters are read only after the wait, which shows up a buffer that threads share.
    const std::lock_guard guard(lock);
    const shim::Kernel& kernel = *function->kernel;
    const std::vector<char> copy((char*)parameters[0], (char*)parameters[0] + kernel.parameter_bytes);
    try {
        shim::run_grid(library(), kernel, copy.data(), {grid_x, grid_y, grid_z}, {x, y, z}, shim_schedule);
    } catch (const std::runtime_error& error) {
        return record(std::string("fault ") + error.what(), kLaunchFailed);
    }
    const std::string place = std::to_string(current()->index) + " " + std::to_string(reinterpret_cast<size_t>(stream));
    return record("launch " + std::string(kernel.name) + " " + place);
}

int synchronise() { return record("synchronise"); }
int unknown() { return record("unknown", kNotSupported); }

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, unsigned long long, int* result) {
    static const std::map<std::string, void*> functions = {
        {"cuInit", (void*)init},
        {"cuDriverGetVersion", (void*)get_version},
        {"cuDeviceGet", (void*)get_device},
        {"cuDeviceGetAttribute", (void*)get_attribute},
        {"cuDevicePrimaryCtxRetain", (void*)retain_context},
        {"cuCtxGetCurrent", (void*)get_context},
        {"cuCtxPushCurrent", (void*)push_context},
        {"cuCtxPopCurrent", (void*)pop_context},
        {"cuThreadExchangeStreamCaptureMode", (void*)exchange_capture_mode},
        {"cuModuleLoadData", (void*)load_module},
        {"cuModuleGetFunction", (void*)get_function},
        {"cuLaunchKernel", (void*)launch},
    };
    const bool waits = std::strstr(name, "Synchronize") || std::strstr(name, "Memcpy");
    *address = functions.count(name) ? functions.at(name) : waits ? (void*)synchronise : (void*)unknown;
    if (result) *result = 0;
    return kSuccess;
}

// A launch hands over no size: the driver reads this many bytes, whatever the caller packed.
extern "C" unsigned shim_parameter_bytes(const char* name) { return find_kernel(name)->parameter_bytes; }

// A line for each event since the last call.
extern "C" const char* shim_take_events() {
    static std::string taken;
    const std::lock_guard guard(lock);
    taken = std::move(events), events.clear();
    return taken.c_str();
}
