// What is fixed for all attention calls of one signature, and how a call is split into tasks.
#pragma once

#include "table.h"

namespace nd {

class AttentionPlan {
public:
    // `call` has everything but the addresses and the seed.
    AttentionPlan(const Attention& call, int max_threads) : call_(call), max_threads_(max_threads) {}

    const Attention& call() const { return call_; }

    // The scores that a call may compute.
    Index elements() const;

    void forward(Attention call) const;
    void backward(Attention call) const;

private:
    Attention call_;
    int max_threads_;
};

}  // namespace nd
