// AdamW's step in one pass.
#include <cmath>

#include "elementwise/table.h"
#include "isa.h"
#include "substitutes.h"
#include "thread_pool.h"

namespace nd {
namespace {

enum Input { kParameter, kGrad, kRate, kMean, kSquare, kLargestSquare, kPower1, kPower2, kMaster, kSkip };
enum Output { kNewParameter, kNewMean, kNewSquare, kNewPower1 = 4, kNewPower2 };
enum Attribute { kBeta1, kBeta2, kEpsilon, kRatio, kDecay, kDecays, kSharesPowers = 9, kAmsgrad };

bool adamw(Request& request) {
    const auto number = [&](Attribute it) { return request.attributes[it].number; };
    const auto input = [&](Input it) { return static_cast<const float*>(request.inputs[it].data); };
    const auto output = [&](Output it) { return static_cast<float*>(request.outputs[it].data); };
    const Index size = request.inputs[kParameter].size;
    if (number(kRatio) != 1 || number(kAmsgrad) || number(kSharesPowers) || input(kMaster) || input(kSkip))
        return false;
    for (const Input it : {kParameter, kGrad, kMean, kSquare, kRate, kPower1, kPower2}) {
        const Index expected = it == kRate || it == kPower1 || it == kPower2 ? 1 : size;
        if (!input(it) || request.inputs[it].type != Type::float32 || request.inputs[it].size != expected) return false;
    }
    request.accept(1 << kNewParameter | 1 << kNewMean | 1 << kNewSquare | 1 << kNewPower1 | 1 << kNewPower2);
    const float beta1 = number(kBeta1), beta2 = number(kBeta2), power1 = *input(kPower1), power2 = *input(kPower2);
    const double rate = *input(kRate), root = std::sqrt(1.0 - power2);
    const AdamArgs args{input(kParameter),
                        input(kGrad),
                        input(kMean),
                        input(kSquare),
                        output(kNewParameter),
                        output(kNewMean),
                        output(kNewSquare),
                        beta1,
                        beta2,
                        float(number(kDecays) * number(kDecay) * rate),
                        float(rate * root / (1.0 - power1)),
                        float(number(kEpsilon) * root)};
    const Index bytes = 7 * sizeof(float) * size;
    const int threads = useful_threads(bytes, request.max_threads);
    const RowChunks chunks = balanced_chunks(size, bytes, threads);
    const auto step = elementwise_kernels(active_kernels().isa).adam;
    parallel_for(chunks.count(), threads,
                 [&](Index chunk, int) { step(args, chunks.first(chunk), chunks.end(chunk)); });
    *output(kNewPower1) = power1 * beta1, *output(kNewPower2) = power2 * beta2;
    return true;
}

const Offered offered("adamw", "tttttottoo:nnnnnnnnnnn:ttttttt", kFloat32, adamw, kInPlace);

}  // namespace
}  // namespace nd
