// Running a grid on the CPU, one thread at a time.
#pragma once

struct Extent {
    unsigned x, y, z;
};

extern "C" Extent threadIdx, blockIdx, blockDim, gridDim;

namespace shim {

struct Kernel {
    const char* name;
    unsigned parameter_bytes;
    void (*run)(const void* parameters);
};

// The kernels' library exports one, as `shim_library`.
struct Library {
    const Kernel* kernels;  // up to one without a name
    int most_threads;
    char *shared_begin, *shared_end;
};

// Of the blocks in a grid, the warps in a block, and the threads in a warp.
enum Order { kAscending, kDescending, kScrambled };

struct Schedule {
    Order order;
    unsigned last_blocks;  // only so many run, or all if 0
};

void barrier(const char* site);
unsigned long long shuffle(const char* site, unsigned lanes, unsigned long long bits, int distance);

// It throws std::runtime_error where a card could hang or give undefined values.
void run_grid(const Library& library, const Kernel& kernel, const void* parameters, Extent grid, Extent block,
              Schedule schedule);

}  // namespace shim
