#include "bias_gradients.h"
#include "decode.h"
#include "prefill.h"

namespace nd::ND_ISA {
namespace {

// How much scratch the constructor of a task takes.
template <class Task, class... Arguments>
Index task_bytes(const Attention& call, Arguments... arguments) {
    Scratch scratch(nullptr);
    const Task task(call, arguments..., scratch);
    return scratch.end();
}

template <class AnyTile>
Index tile_bytes(const Attention& call) {
    Scratch scratch(nullptr);
    scratch.take<AnyTile>(1);
    AnyTile tile;
    tile.take_arrays(call, scratch);
    return scratch.end();
}

template <class C>
AttentionSizes sizes(const Attention& call) {
    const auto decode_bytes = [&](Index rows) { return task_bytes<Decode<C>>(call, Index(0), Span{}, rows); };
    return {
        kTileRows<C>,
        tile_bytes<ForwardTile<C>>(call),
        tile_bytes<BackwardTile<C>>(call),
        Index(ForwardTile<C>::settled_size(call) * sizeof(double)),
        task_bytes<Prefill<C>>(call),
        task_bytes<Backward<C>>(call),
        task_bytes<MaskGradient<C>>(call),
        sink_gradient_bytes<C>(call),
        decode_bytes(0),
        decode_bytes(1) - decode_bytes(0),
        Index(decoded_stride<C>(call) * sizeof(C)),
        key_sums_bytes<C>(call),
    };
}

template <class C>
constexpr AttentionKernels kKernels = {
    sizes<C>,    summarise<C>,      prefill<C>,       decode_split<C>,  merge_decoded<C>,
    backward<C>, merge_key_sums<C>, mask_gradient<C>, sink_gradient<C>,
};

}  // namespace

const AttentionTable attention_table = {kKernels<float>, kKernels<double>};

}  // namespace nd::ND_ISA
