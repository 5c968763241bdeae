"""Two kernels for CPUs, in C++. They are strings so that a run's record of its code covers them.

Both take 32 tokens at a time, one to a vector lane. `library` in kernels/cpu.py puts COMMON and
their sizes, as constants, in front.
"""

COMMON = r"""
#include <cmath>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 8;  // ROWS x 2 sums stay in registers
#elif defined(__AVX2__)
constexpr int LANES = 8, ROWS = 4;
#else
#error "with vectors of 128 bits, this is many times slower than PyTorch's kernel"
#endif
constexpr int Q = 32;  // tokens in a block
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Not a function that returns vec&: through a reference, clang forgets that p may be unaligned.
#define at(p) (*(vec*)(p))
static float* aligned(std::vector<float>& room) {  // to a cache line
  return (float*)(((size_t)room.data() + 63) / 64 * 64);
}

// For x <= 0. Weights below 1e-20 become 0, since denormals are slow. NaN stays NaN.
static inline vec exp_of(vec x) {
  ivec n = __builtin_convertvector(x * 1.44269504f - 0.5f, ivec);
  vec r = x - __builtin_convertvector(n, vec) * 0.693147181f;
  vec series = r * (1.f / 720) + 1.f / 120;
  for (float term : {1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + term;
  return x < -46.f ? vec{} : series * (vec)((n + 127) << 23);
}

// c (rows, WIDTH) = a (rows, depth) times b (depth, WIDTH), or c += that.
// The other template arguments are strides: a has any two, and b and c have contiguous rows.
template <int WIDTH, int A_ROW, int A_STEP, int B_ROW, int C_ROW, bool ADD = false>
static void matmul(const float* a, const float* b, float* c, int rows, int depth) {
  constexpr int N = WIDTH % (2 * LANES) ? 1 : 2;
  for (long row = 0; row < rows; row += ROWS)
    for (int column = 0; column < WIDTH; column += N * LANES) {
      float* out = c + row * C_ROW + column;
      vec sum[ROWS][N];
#pragma GCC unroll 16
      for (int i = 0; i < ROWS * N; i++)
        sum[i / N][i % N] = ADD ? at(out + i / N * C_ROW + i % N * LANES) : vec{};
#pragma GCC unroll 4
      for (long k = 0; k < depth; k++) {
        vec left = at(b + k * B_ROW + column), right = at(b + k * B_ROW + column + (N - 1) * LANES);
        asm("" : "+v"(left), "+v"(right));  // in registers: GCC would load them again for each row
#pragma GCC unroll 16
        for (int i = 0; i < ROWS * N; i++)
          sum[i / N][i % N] += a[(row + i / N) * A_ROW + k * A_STEP] * (i % N ? right : left);
      }
#pragma GCC unroll 16
      for (int i = 0; i < ROWS * N; i++)
        at(out + i / N * C_ROW + i % N * LANES) = sum[i / N][i % N];
    }
}
"""

# Causal attention, with H heads, keys of D channels and values of DV. PyTorch's own kernel works in
# tiles of 512 keys, so on a short sequence it computes all the hidden half.
ATTENTION = r"""
constexpr int QK = H * D, V = H * DV;  // from one position to the next, in (B, T, H, channels)

// A block's rows (Q, WIDTH) -> (WIDTH, Q), times a factor.
template <int WIDTH>
static void transpose(const float* rows, float* out, float factor) {
  for (int i = 0; i < Q; i++)
    for (int d = 0; d < WIDTH; d++) out[d * Q + i] = factor * rows[i * H * WIDTH + d];
}

// One head of one sequence. Query i sees the keys first[i] to i, and `first` never falls.
struct Head {
  const float *q, *k, *v, *bias;
  const int* first;

  // The block's logits (keys, Q), -inf where hidden. Returns its first key.
  int logits(int start, float* out) const {
    const int low = first[start] / ROWS * ROWS, end = start + Q;
    alignas(64) float queries[D * Q];
    transpose<D>(q + (long)start * QK, queries, 1 / std::sqrt((float)D));
    matmul<Q, QK, 1, Q, Q>(k + (long)low * QK, queries, out, end - low, D);
    for (int lane = 0; lane < Q; lane += LANES) {
      ivec own, earliest = *(const ivec*)(first + start + lane);
      for (int i = 0; i < LANES; i++) own[i] = start + lane + i;
      for (int j = low; j < end; j++) {
        float* logit = out + (j - low) * Q + lane;
        at(logit) = (earliest <= j) & (own >= j) ? at(logit) + bias[j] : vec{} - INFINITY;
      }
    }
    return low;
  }
};

// q and k are (B, T, H, D), v and y (B, T, H, DV), bias and log_sum (B, H, T), and first (B, T).
extern "C" void forward(int B, int T, int threads, const float* q, const float* k, const float* v,
                        const float* bias, const int* first, float* y, float* log_sum) {
#pragma omp parallel for num_threads(threads)
  for (long n = 0; n < B * H; n++) {
    const long origin = n / H * T * H + n % H;
    const Head head{q + origin * D, k + origin * D, v + origin * DV, bias + n * T,
                    first + n / H * T};
    std::vector<float> room(T * Q + 16);
    float* weights = aligned(room);
    for (long start = 0; start < T; start += Q) {
      const long low = head.logits(start, weights), keys = start + Q - low;
      for (int lane = 0; lane < Q; lane += LANES) {
        float* w = weights + lane;
        vec top = at(w), total = {};
        for (int j = 1; j < keys; j++) top = at(w + j * Q) > top ? at(w + j * Q) : top;
        for (int j = 0; j < keys; j++) total += at(w + j * Q) = exp_of(at(w + j * Q) - top);
        const vec share = 1.f / total;
        for (int j = 0; j < keys; j++) at(w + j * Q) *= share;
        for (int i = 0; i < LANES; i++)
          log_sum[n * T + start + lane + i] = top[i] + std::log(total[i]);
      }
      matmul<DV, 1, Q, V, V>(weights, head.v + low * V, y + origin * DV + start * V, Q, keys);
    }
  }
}

// dk, dv and dbias must hold zeros. The weights are made again, a block at a time.
extern "C" void backward(int B, int T, int threads, const float* q, const float* k, const float* v,
                         const float* bias, const int* first, const float* log_sum,
                         const float* dy, const float* dlog_sum, float* dq, float* dk, float* dv,
                         float* dbias) {
  const float scale = 1 / std::sqrt((float)D);
#pragma omp parallel for num_threads(threads)
  for (long n = 0; n < B * H; n++) {
    const long origin = n / H * T * H + n % H;
    const Head head{q + origin * D, k + origin * D, v + origin * DV, bias + n * T,
                    first + n / H * T};
    std::vector<float> room(T * (2 * Q + LANES) + 16);
    float* weights = aligned(room);
    float *dlogits = weights + T * Q, *dbias_by_lane = dlogits + T * Q;
    alignas(64) float dy_across[DV * Q];
    for (long start = 0; start < T; start += Q) {
      const long low = head.logits(start, weights), keys = start + Q - low;
      const float* own_dy = dy + origin * DV + start * V;
      transpose<DV>(own_dy, dy_across, 1);
      matmul<Q, V, 1, Q, Q>(head.v + low * V, dy_across, dlogits, keys, DV);
      for (int lane = 0; lane < Q; lane += LANES) {
        float *w = weights + lane, *d = dlogits + lane;
        const vec log_total = at(log_sum + n * T + start + lane);
        vec mean = -at(dlog_sum + n * T + start + lane);
        for (int j = 0; j < keys; j++) {
          at(w + j * Q) = exp_of(at(w + j * Q) - log_total);
          mean += at(w + j * Q) * at(d + j * Q);
        }
        for (int j = 0; j < keys; j++) {
          const vec dlogit = at(w + j * Q) * (at(d + j * Q) - mean);
          at(dbias_by_lane + (low + j) * LANES) += dlogit;
          at(d + j * Q) = scale * dlogit;
        }
      }
      const long own = origin * D + start * QK, seen = origin * D + low * QK;
      matmul<DV, Q, 1, V, V, true>(weights, own_dy, dv + origin * DV + low * V, keys, Q);
      matmul<D, Q, 1, QK, QK, true>(dlogits, q + own, dk + seen, keys, Q);
      matmul<D, 1, Q, QK, QK>(dlogits, k + seen, dq + own, Q, keys);
    }
    for (int i = 0; i < T * LANES; i++) dbias[n * T + i / LANES] += dbias_by_lane[i];
  }
}
"""

# A plain head of C channels, its loss and gradients. A block's logits never leave the cache.
HEAD = r"""
#include <algorithm>

constexpr int SLICE = 64;  // of the vocabulary, which is padded to a multiple of that

// The losses of 32 tokens, from their logits z (padded, Q). z times `share` is then their gradient.
static void softmax(float* z, const int* target, int padded, float* losses, float* share) {
  for (int lane = 0; lane < Q; lane += 2 * LANES) {  // two at a time, to hide their latency
    float *a = z + lane, *b = a + LANES;
    vec top[2] = {at(a), at(b)}, total[2] = {};
    for (long j = 0; j < padded * Q; j += Q) {
      top[0] = at(a + j) > top[0] ? at(a + j) : top[0];
      top[1] = at(b + j) > top[1] ? at(b + j) : top[1];
    }
    for (int i = 0; i < 2 * LANES; i++)
      losses[lane + i] = top[i / LANES][i % LANES] - a[std::max(target[lane + i], 0) * Q + i];
    for (long j = 0; j < padded * Q; j += Q) {
      total[0] += at(a + j) = exp_of(at(a + j) - top[0]);
      total[1] += at(b + j) = exp_of(at(b + j) - top[1]);
    }
    for (int i = lane; i < lane + 2 * LANES; i++) {
      const float sum = total[(i - lane) / LANES][i % LANES];
      losses[i] = target[i] < 0 ? 0 : losses[i] + std::log(sum);
      share[i] = target[i] < 0 ? 0 : 1 / sum;
      z[std::max(target[i], 0) * Q + i] -= sum;  // softmax - one-hot
    }
  }
}

// x and dx are (N, C), w is (padded, C), and targets and losses are (N). Q divides N. A negative
// target is skipped. dx and dw (parts, padded, C) must hold zeros: each thread adds to one part.
extern "C" void head(int N, int vocab, int padded, int parts, const float* x, const float* w,
                     const int* targets, float* losses, float* dx, float* dw) {
#pragma omp parallel for num_threads(parts)
  for (long part = 0; part < parts; part++) {
    std::vector<float> room(padded * Q + 16);
    float* z = aligned(room);
    alignas(64) float across[C * Q], share[Q];
    for (long start = part * Q; start < N; start += parts * Q) {
      const float* rows = x + start * C;
      for (int i = 0; i < C * Q; i++) across[i] = rows[i % Q * C + i / Q];
      matmul<Q, C, 1, Q, Q>(w, across, z, padded, C);
      std::fill(z + vocab * Q, z + padded * Q, -INFINITY);
      softmax(z, targets + start, padded, losses + start, share);
      for (long j = 0; j < padded; j += SLICE) {
        float* dz = z + j * Q;
        for (int i = 0; i < SLICE * Q; i += LANES) at(dz + i) *= at(share + i % Q);
        matmul<C, Q, 1, C, C, true>(dz, rows, dw + (part * padded + j) * C, SLICE, Q);
        matmul<C, 1, Q, C, C, true>(dz, w + j * C, dx + start * C, Q, SLICE);
      }
    }
  }
}
"""
