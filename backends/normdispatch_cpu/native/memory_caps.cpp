#include "memory_caps.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>

namespace nd {
namespace {

constexpr std::size_t kUncapped = std::numeric_limits<std::size_t>::max() / 2;

// The start of a file, which is empty if it cannot be read.
class Text {
public:
    explicit Text(const char* path) {
        const int file = open(path, O_RDONLY | O_CLOEXEC);
        if (file < 0) return;
        [[maybe_unused]] const ssize_t length = read(file, text_, sizeof text_ - 1);
        close(file);
    }

    std::size_t first_number(std::size_t otherwise) const { return number_at(text_, otherwise); }

    // The number that follows the first occurrence of `label`.
    std::size_t number_after(const char* label, std::size_t otherwise) const {
        const char* found = std::strstr(text_, label);
        return found ? number_at(found + std::strlen(label), otherwise) : otherwise;
    }

private:
    static std::size_t number_at(const char* start, std::size_t otherwise) {
        char* end = nullptr;
        const std::size_t number = std::strtoull(start, &end, 10);
        return end == start ? otherwise : number;
    }

    char text_[4096] = {};
};

std::size_t excess(std::size_t amount, std::size_t over) { return amount - std::min(amount, over); }

std::size_t room_under_limit(int resource, const char* usage_label) {
    rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return kUncapped;
    return excess(limit.rlim_cur, Text("/proc/self/status").number_after(usage_label, 0) << 10);
}

// Cached files count as room, because the system drops them before it enforces the limit.
std::size_t room_in_cgroup(const CgroupCap& cap) {
    const Text statistics(cap.statistics.c_str());
    // Only in version 1 do the figures that cover a group's descendants have names of their own.
    const std::size_t cached =
        statistics.number_after("\ntotal_active_file ", statistics.number_after("\nactive_file ", 0)) +
        statistics.number_after("\ntotal_inactive_file ", statistics.number_after("\ninactive_file ", 0));
    const std::size_t used = excess(Text(cap.usage.c_str()).first_number(0), cached);
    return excess(Text(cap.limit.c_str()).first_number(kUncapped), used);
}

}  // namespace

std::size_t room_under_caps(const std::vector<CgroupCap>& cgroups) noexcept {
    std::size_t room =
        std::min({kUncapped, room_under_limit(RLIMIT_AS, "\nVmSize:"), room_under_limit(RLIMIT_DATA, "\nVmData:")});
    for (const CgroupCap& cap : cgroups) room = std::min(room, room_in_cgroup(cap));
    return room;
}

}  // namespace nd
