// How much more memory this process may take before it meets a cap.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace nd {

// The paths of a cgroup's files.
struct CgroupCap {
    std::string limit, usage, statistics;
};

// The least room under RLIMIT_AS, RLIMIT_DATA and the cgroups, or more than any machine has if nothing caps it.
// It allocates nothing, because memory may be short.
std::size_t room_under_caps(const std::vector<CgroupCap>& cgroups) noexcept;

}  // namespace nd
