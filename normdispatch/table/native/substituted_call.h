// A call of one of Paddle's kernels, as a backend's substitute sees it.
#pragma once

#include <optional>

#include "check.h"
#include "substitute.h"

namespace nd::table {

// Returns the substitute of this name that has the entry's dtype and arguments, if there is one.
const substitute::Substitute* substitute_for(const Entry& entry, const substitute::Offer& offer);
DataType dtype_of(substitute::Type type);

class SubstitutedCall : substitute::Request {
public:
    SubstitutedCall(const Entry& entry, const Call& call, int max_threads);

    // Returns whether the substitute has taken the call. `before` is called once it has, and before it writes.
    bool run(const std::function<void()>& before);

private:
    void accept(uint32_t written) override;
    void allocate(Tensor& output) const;

    const Entry& entry_;
    const Call& call_;
    const std::function<void()>* before_ = nullptr;
    Few<substitute::Array> inputs_, outputs_;
    paddle::small_vector<substitute::Value, 12> attributes_;
};

}  // namespace nd::table
