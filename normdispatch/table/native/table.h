// Putting our entries into Paddle's table, and taking them out.
#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "entry.h"

namespace nd::table {

// This is what rules.py knows of a kernel.
struct Listing {
    std::string name, backend, layout, dtype;
    Key key;
    std::optional<std::tuple<std::string, std::vector<int>, std::string>> signature;
};

std::vector<Listing> list_kernels();

// All entries that have been made, by their index.
std::vector<Entry*>& entries();

// Another thread may be running a kernel, by a reference into the table. So no map is changed or freed: each is swapped
// with a copy that has our entries. This is never freed either.
class Replacement {
public:
    Replacement(const std::vector<Rule>& rules, const substitute::Offer* offer);

    void set_enabled(bool is_enabled);
    const Kernel& kernel(const std::string& name, const Key& key) const;

private:
    void add(const Rule& rule);

    std::atomic<bool> is_enabled_{false};
    std::map<std::string, phi::KernelKeyMap> others_;  // These are the maps that are not in the table now.
};

// Lookups miss oneDNN's kernels of these names, and find again those that an earlier call has hidden.
void hide_onednn_kernels(const std::vector<std::string>& names);

// It throws unless this Paddle lays out and calls its kernels as we expect.
void self_test(const Rule& widened_scale);

}  // namespace nd::table
