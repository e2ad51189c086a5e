// float32 RMSNorm over contiguous [rows, width]. The arithmetic is in double: a long float sum drifts too far.
#include <math.h>
#include <stdint.h>

#define MAX_WIDTH 16384  // the backward keeps a sum for each column on the stack

const int64_t rms_norm_max_width = MAX_WIDTH;

static double inverse_rms(const float *x, int64_t width, double epsilon) {
    double squares = 0;
    for (int64_t i = 0; i < width; i++) squares += (double)x[i] * x[i];
    return 1 / sqrt(squares / width + epsilon);
}

// y = n * (weight + offset), for n = x / rms(x)
void rms_norm_forward(const float *x, const float *weight, float *y,
                      int64_t rows, int64_t width, double epsilon, double offset) {
    for (int64_t row = 0; row < rows; row++, x += width, y += width) {
        const double inverse = inverse_rms(x, width, epsilon);
        for (int64_t i = 0; i < width; i++) y[i] = x[i] * inverse * (weight[i] + offset);
    }
}

// dx = (g - n * mean(g * n)) / rms(x), for g = grad * (weight + offset); dweight sums grad * n over the rows
void rms_norm_backward(const float *grad, const float *x, const float *weight, float *dx, float *dweight,
                       int64_t rows, int64_t width, double epsilon, double offset) {
    double columns[MAX_WIDTH];
    for (int64_t i = 0; i < width; i++) columns[i] = 0;
    for (int64_t row = 0; row < rows; row++, grad += width, x += width, dx += width) {
        const double inverse = inverse_rms(x, width, epsilon);
        double products = 0;
        for (int64_t i = 0; i < width; i++) products += grad[i] * (weight[i] + offset) * x[i] * inverse;
        const double mean = products / width;
        for (int64_t i = 0; i < width; i++) {
            const double normalised = x[i] * inverse;
            dx[i] = (grad[i] * (weight[i] + offset) - normalised * mean) * inverse;
            columns[i] += grad[i] * normalised;
        }
    }
    for (int64_t i = 0; i < width; i++) dweight[i] = columns[i];
}
