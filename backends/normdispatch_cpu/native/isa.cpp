#include "isa.h"

#include <atomic>
#include <stdexcept>

#if defined(ND_HAS_avx2) || defined(ND_HAS_avx512)
#include <cpuid.h>
#endif

namespace nd {

namespace {

struct InstructionSet {
    const char* name;
    const KernelTable* kernels;
};

#if defined(ND_HAS_avx2) || defined(ND_HAS_avx512)
bool runs_avx2() {
    __builtin_cpu_init();
    unsigned eax, ebx, ecx, edx;  // not every compiler's __builtin_cpu_supports knows F16C
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

std::vector<InstructionSet> detect() {
    std::vector<InstructionSet> found;
#if defined(ND_HAS_avx512)
    if (runs_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        found.push_back({"avx512", &avx512::kernel_table});
    }
#endif
#if defined(ND_HAS_avx2)
    if (runs_avx2()) found.push_back({"avx2", &avx2::kernel_table});
#endif
#if defined(ND_HAS_neon)
    found.push_back({"neon", &neon::kernel_table});
#endif
    found.push_back({"baseline", &baseline::kernel_table});
    return found;
}

// Never destroyed: a daemon thread may be in a kernel while the process exits.
const std::vector<InstructionSet>& available = *new std::vector<InstructionSet>(detect());
std::atomic<const InstructionSet*> active{&available.front()};

}  // namespace

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const InstructionSet& set : available) names.emplace_back(set.name);
    return names;
}

std::string active_instruction_set() { return active.load()->name; }

void use_instruction_set(const std::string& name) {
    for (const InstructionSet& set : available) {
        if (name == set.name) return active.store(&set);
    }
    throw std::invalid_argument("instruction set '" + name + "' is not available");
}

const KernelTable& active_kernels() { return *active.load()->kernels; }

}  // namespace nd
