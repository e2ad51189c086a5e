// Attention as the vendors offer it. None of these takes care of a row that sees no key, or of NaN under a mask.
#pragma once

#include <numeric>

#include "elementwise.h"
#include "rms_norm.h"
#include "softmax.h"

namespace {

class Attention {
   public:
    Attention(const Dense& query, const Dense& key, const Dense& value, bool causal)
        : batch(query.dims()[is_sequence_first()]),
          queries(query.dims()[!is_sequence_first()]),
          keys(key.dims()[!is_sequence_first()]),
          heads(query.dims()[2]),
          key_heads(key.dims()[2]),
          dim(width_of(query)),
          scale(1 / std::sqrt(dim)),
          causal_(causal),
          q_(read(query)),
          k_(read(key)),
          v_(read(value)) {
        PD_CHECK(key.dims() == value.dims() && key.dtype() == query.dtype(), "the key and the value do not match");
        for (const Dense* input : {&query, &key, &value}) check_aligned(*input);
    }

    void add(const Dense& mask) {
        const phi::DDim shape = mask.dims();
        PD_CHECK(shape.size() == 4 && shape[0] == batch && shape[2] == queries && shape[3] == keys, "the mask must be whole");
        addends_ = broadcast(mask, {batch, heads, queries, keys});
        for (double& addend : addends_) {
            PD_CHECK(addend != -INFINITY, "the library is closed, so nothing shows that it takes -inf");
            if (mask.dtype() == DataType::BOOL) addend = addend ? -INFINITY : 0;
            // CUDA's kernel adds the mask to unscaled scores, and overflows on the way.
            if (is_cuda_port) addend = float(addend / scale) * scale;
        }
    }

    Values output() const {
        Values y(q_.size());
        each_weight([&](double weight, int64_t query, int64_t key) {
            for (int64_t i = 0; i < dim; ++i) y[query + i] += weight * v_[key + i];
        });
        return y;
    }

    std::vector<Values> gradients(const Values& y, const Values& grad) const {
        Values dq(q_.size()), dk(k_.size()), dv(v_.size());
        each_weight([&](double weight, int64_t query, int64_t key) {
            const double slope = weight * scale * (dot(&grad[query], &v_[key]) - dot(&grad[query], &y[query]));
            for (int64_t i = 0; i < dim; ++i) {
                dq[query + i] += slope * k_[key + i];
                dk[key + i] += slope * q_[query + i];
                dv[key + i] += weight * grad[query + i];
            }
        });
        return {dq, dk, dv};
    }

    const int64_t batch, queries, keys, heads, key_heads, dim;
    double scale;

   private:
    static bool is_sequence_first() { return vendor == "sdaa"; }

    double dot(const double* left, const double* right) const { return std::inner_product(left, left + dim, right, 0.0); }

    int64_t start(int64_t sample, int64_t position, int64_t length, int64_t head, int64_t count) const {
        return ((is_sequence_first() ? position * batch + sample : sample * length + position) * count + head) * dim;
    }

    // Calls visit(weight, the start of its query, the start of its key). Causal rows are aligned to the first key.
    template <class Visit>
    void each_weight(Visit visit) const {
        for (int64_t row = 0; row < batch * heads * queries; ++row) {
            const int64_t sample = row / queries / heads, head = row / queries % heads, position = row % queries;
            const int64_t query = start(sample, position, queries, head, heads);
            const auto key = [&](int64_t j) { return start(sample, j, keys, head * key_heads / heads, key_heads); };
            Values weights(causal_ ? std::min(position + 1, keys) : keys);
            for (size_t j = 0; j < weights.size(); ++j) {
                weights[j] = dot(&q_[query], &k_[key(j)]) * scale;
                if (!addends_.empty()) weights[j] = float(weights[j] + addends_[row * keys + j]);
            }
            softmax(weights.data(), weights.size());
            for (size_t j = 0; j < weights.size(); ++j) visit(weights[j], query, key(j));
        }
    }

    const bool causal_;
    const Values q_, k_, v_;
    Values addends_;
};

Attention flash(const Dense& query, const Dense& key, const Dense& value, const Optional& mask, bool causal) {
    Attention attention(query, key, value, vendor == "sdaa" ? bool(mask) : causal);
    PD_CHECK(attention.dim % 8 == 0 && attention.dim <= (is_cuda_port ? 256 : 128), "the dim is unsupported");
    PD_CHECK(is_cuda_port || query.dims() == key.dims(), "the key is read with the query's shape");
    if (mask && is_cuda_port) {
        PD_CHECK(!causal && mask->dtype() == query.dtype(), "the mask is causal too, or has another dtype");
        if (vendor == "iluvatar_gpu") launched += "wait ";  // It reads the mask's least value on the host.
        attention.add(*mask);
    }
    return attention;
}

void flash_attn(const Context& context, const Dense& query, const Dense& key, const Dense& value, const Optional& seed,
                const Optional& mask, float, bool causal, bool, bool, const std::string&, Dense* out, Dense*,
                Dense* normaliser, Dense* used_seed) {
    launched += seed || vendor == "sdaa" ? "attention " : "attention random_draw ";
    write(context, flash(query, key, value, mask, causal).output(), query.dtype(), out);
    write(context, {0}, DataType::FLOAT32, &normaliser->Resize({1}));
    write(context, {0, 0}, DataType::INT64, &used_seed->Resize({2}));
}

void flash_attn_grad(const Context& context, const Dense& query, const Dense& key, const Dense& value, const Dense& y,
                     const Dense&, const Dense&, const Optional& mask, const Dense& grad, float, bool causal, Dense* dq,
                     Dense* dk, Dense* dv) {
    launched += "attention_grad ";
    check_aligned(grad);
    PD_CHECK(dq && dk && dv, "the tensor to allocate is nullptr");
    const std::vector<Values> found = flash(query, key, value, mask, causal).gradients(read(y), read(grad));
    write(context, found[0], query.dtype(), dq);
    write(context, found[1], query.dtype(), dk);
    write(context, found[2], query.dtype(), dv);
}

void fused_dot_product_attention(const Context& context, const Dense& query, const Dense& key, const Dense& value,
                                 const Optional& mask, const Optional&, const Optional&, float scale, float, bool,
                                 const std::string& mask_type, const std::string&, Dense* out, Dense*, Dense*) {
    launched += "attention ";
    Attention attention(query, key, value, mask_type == "causal");
    attention.scale = scale;
    if (mask) attention.add(*mask);
    write(context, attention.output(), query.dtype(), out);
}

using OptionalTensor = paddle::optional<Tensor>;

// True means hidden. The causal flag overrides the mask, and the triangle flag skips what lies above the diagonal.
Attention on_npu(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask, bool causal,
                 bool is_triangle) {
    Attention attention(dense(query), dense(key), dense(value), causal || (mask && is_triangle));
    PD_CHECK(!causal || attention.queries == attention.keys, "the causal mask is square");
    if (mask && !causal) {
        PD_CHECK(mask->dtype() == DataType::BOOL, "the mask must be bool");
        attention.add(dense(*mask));
    }
    return attention;
}

Tensors npu_attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& seed,
                      const OptionalTensor& mask, float, bool causal, bool, bool is_test, bool is_triangle) {
    launched += seed || is_test ? "attention " : "attention random_draw ";
    return {new_tensor(on_npu(query, key, value, mask, causal, is_triangle).output(), query.shape(), query.dtype(), query)};
}

Tensors npu_attention_grad(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& grad,
                           const OptionalTensor& mask, const Tensor& y, float, bool causal, bool is_triangle) {
    launched += "attention_grad ";
    const auto found = on_npu(query, key, value, mask, causal, is_triangle).gradients(read(dense(y)), read(dense(grad)));
    return {new_tensor(found[0], query.shape(), query.dtype(), query), new_tensor(found[1], key.shape(), key.dtype(), key),
            new_tensor(found[2], value.shape(), value.dtype(), value)};
}

Tensors gcu_attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask, float,
                      bool, bool is_test) {
    launched += "attention ";
    PD_CHECK(is_test && mask && mask->shape()[1] == 1, "it serves inference, with a mask that the heads share");
    Attention attention(dense(query), dense(key), dense(value), false);
    attention.add(dense(*mask));
    return {new_tensor(attention.output(), query.shape(), query.dtype(), query)};
}

}  // namespace
