// Runs the CPU backend's plans in a program of their own, which can be built for a sanitizer or another processor.
// A request is a list of numbers and a list of buffers, as remote.py writes them. The answer is the buffers afterwards.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "batch_norm_plan.h"
#include "isa.h"
#include "mask_plan.h"
#include "rms_norm_plan.h"

using namespace nd;

namespace {

void receive(void* target, size_t bytes) {
    if (bytes && std::fread(target, bytes, 1, stdin) != 1) std::exit(0);
}

double receive_number() {
    double number;
    return receive(&number, sizeof number), number;
}

// It ends with its allocation, so that the address sanitizer sees any access past it.
struct Bytes {
    size_t size, offset;
    std::unique_ptr<char, decltype(&std::free)> block{nullptr, std::free};

    Bytes(size_t size, size_t offset) : size(size), offset(offset) {
        void* memory = nullptr;
        if (size && posix_memalign(&memory, 64, offset + size)) std::abort();
        block.reset(static_cast<char*>(memory));
    }
    char* data() const { return size ? block.get() + offset : nullptr; }
};

struct Request {
    std::vector<double> numbers;
    std::vector<Bytes> buffers;
    size_t position = 0;

    double number() { return numbers.at(position++); }
    Index index() { return Index(number()); }
    Dtype dtype() { return Dtype(index()); }
    char* operator[](size_t i) const { return buffers.at(i).data(); }

    std::optional<Dtype> optional_dtype() {
        const Index code = index();
        return code < 0 ? std::nullopt : std::optional(Dtype(code));
    }

    Shape shape() {
        Shape extents(index());
        for (Index& extent : extents) extent = index();
        return extents;
    }

    std::optional<MaskLayout> mask(const Shape& scores) {
        const Shape own = shape();
        if (own.empty()) return std::nullopt;
        return MaskLayout(scores, own, {int(index()), bool(index())});
    }
};

// Braces evaluate from left to right, so fields are read in their order.
void run_rms_norm(Request& r, Index method) {
    const RmsNormPlan plan{r.index(),          r.index(),          r.dtype(),          r.dtype(),
                           r.optional_dtype(), r.optional_dtype(), r.optional_dtype(), r.optional_dtype(),
                           r.number(),         r.number(),         int(r.index())};
    if (method == 0) plan.forward(r[0], r[1], r[2], r[3], r[4], r[5]);
    if (method == 1) plan.backward(r[0], r[1], r[2], r[3], r[4], r[5], r[6]);
}

void run_masks(Request& r, Index method) {
    const Shape shape = r.shape();
    const MaskPlan plan{{shape, r.dtype(), bool(r.index()), r.mask(shape), r.optional_dtype(), r.mask(shape)},
                        r.number(),
                        int(r.index())};
    if (method == 0) plan.add_forward(r[0], {r[1], r[2]}, r[3]);
    if (method == 1) plan.add_backward(r[0], {r[1], r[2]}, r[3], r[4]);
    if (method == 2) plan.softmax_forward(r[0], {r[1], r[2]}, r[3]);
    if (method == 3) plan.softmax_backward(r[0], r[1], r[2], r[3]);
}

void run_batch_norm(Request& r, Index method) {
    const BatchNormPlan plan{{r.index(), r.index(), r.index(), r.dtype()},
                             r.dtype(),
                             r.dtype(),
                             r.dtype(),
                             r.dtype(),
                             r.dtype(),
                             r.dtype(),
                             int(r.index())};
    if (method == 0) return plan.moments(r[0], r[1], r[2]);
    const double epsilon = r.number();
    if (method == 1) plan.normalise(r[0], {r[1], r[2], epsilon}, r[3], r[4], r[5]);
    if (method == 2) plan.sums(r[0], r[1], {r[2], r[3], epsilon}, r[4], r[5]);
    if (method == 3) plan.input_gradient(r[0], r[1], {r[2], r[3], epsilon}, r[4], r[5], r[6], r.number(), r[7]);
    if (method == 4) plan.training(r[0], r[1], r[2], epsilon, r[3], r[4], r[5]);
    if (method == 5) plan.training_backward(r[0], r[1], {r[2], r[3], epsilon}, r[4], r[5], r[6], r[7]);
}

void run(Request& request) {
    const Index plan = request.index(), method = request.index();
    (plan == 0 ? run_rms_norm : plan == 1 ? run_masks : run_batch_norm)(request, method);
}

}  // namespace

int main(int, char** arguments) {
    use_instruction_set(arguments[1]);
    for (;;) {
        Request request, twin;
        request.numbers.resize(size_t(receive_number()));
        for (double& number : request.numbers) number = receive_number();
        twin.numbers = request.numbers;
        for (size_t count = size_t(receive_number()); count; --count) {
            const size_t size = size_t(receive_number()), offset = size_t(receive_number());
            receive(request.buffers.emplace_back(size, offset).data(), size);
            if (char* copy = twin.buffers.emplace_back(size, offset).data())
                std::memcpy(copy, request.buffers.back().data(), size);
        }
        // Two callers at once compete for the workers and the pool, and must get the same bits.
        std::thread other([&] { run(twin); });
        run(request);
        other.join();
        for (size_t i = 0; i < request.buffers.size(); ++i) {
            const size_t size = request.buffers[i].size;
            if (!size) continue;
            if (std::memcmp(request[i], twin[i], size))
                return std::fputs("two callers got different bits\n", stderr), 1;
            std::fwrite(request[i], size, 1, stdout);
        }
        std::fflush(stdout);
    }
}
