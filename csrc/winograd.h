// Winograd's convolutions (Lavin and Gray, 2016), for a CPU in float32.
//
// Filtering is the transpose of multiplying two polynomials, which takes one product at each of a few points.
// For a 4×4 tile of results, a 3×3 kernel then needs 36 products in place of 144. A 4×4 kernel of stride 2 is a
// 2×2 one on each phase of the stride, and needs 25 in place of 64.
//
// At each point the input X, the weight W and the result Y are matrices, with Y = X Wᵀ. So a convolution and
// both its gradients are one kind of work: a matrix product, whose factors are taken to the points a block at a
// time and whose result is taken back. Nothing larger than a block is stored, so all of it stays in the cache.
#pragma once

#include <algorithm>
#include <cstdint>

#define RELFAST_UNROLLED _Pragma("GCC unroll 8")

namespace relfast::winograd {

constexpr int kTile = 4;
constexpr int kMostPoints = 6;                         // Along a side.
constexpr int kRows = 64, kColumns = 64, kDepth = 32;  // Of a block of the product.

// What takes `kSide` pixels along a tile's side to the points. The last point is infinity.
template <int kPoints, int kSide>
struct Transform {
  float at[kPoints][kSide] = {};

  constexpr Transform() {
    // Points near ±1 round least, and with these the zeros below are exact.
    constexpr double of_six[] = {0, 0.625, -0.625, 1.5, -1.5}, of_five[] = {0, 1, -1, 0.5};
    const double* points = kPoints == 6 ? of_six : of_five;
    for (int p = 0; p < kPoints; ++p) {
      const bool is_finite = p < kPoints - 1;
      // The polynomial that is zero at every other finite point, and its value at this one.
      double coefficients[kPoints] = {1}, value = 1, power = 1;
      for (int q = 0; q < kPoints - 1; ++q) {
        if (q == p) continue;
        for (int i = kPoints - 1; i >= 0; --i) {
          coefficients[i] = (i ? coefficients[i - 1] : 0) - points[q] * coefficients[i];
        }
        if (is_finite) value *= points[p] - points[q];
      }
      // Its side tells whether this is for the input, the result or the weight.
      for (int i = 0; i < kSide; ++i) {
        const double evaluated = is_finite ? power : i == kSide - 1;
        at[p][i] = kSide == kPoints ? coefficients[i] : kSide == kTile ? evaluated : evaluated / value;
        if (is_finite) power *= points[p];
      }
    }
  }
};

struct Tile {
  int64_t image, down, across;
};

// Channels-last images, seen as a matrix: a row for each tile, and a column for each phase and channel.
// A weight is one image, of one tile, for each of its rows.
struct Maps {
  float* values;
  int64_t images, height, width, channels, stride, padding, down, across;

  int64_t tiles() const { return down * across; }
  int64_t rows() const { return images * tiles(); }
  int64_t columns() const { return stride * stride * channels; }
  bool has(int64_t y, int64_t x) const { return (uint64_t(y) < uint64_t(height)) & (uint64_t(x) < uint64_t(width)); }
  Tile tile(int64_t row) const { return {row / tiles(), row / across % down, row % across}; }

  // As `tile` of the next row, without its divisions.
  Tile after(Tile t) const {
    if (t.across + 1 < across) return {t.image, t.down, t.across + 1};
    return t.down + 1 < down ? Tile{t.image, t.down + 1, 0} : Tile{t.image + 1, 0, 0};
  }
};

struct Range {
  int64_t first, count;
};

// One of those matrices at every point. The gap keeps the points out of each other's cache sets.
template <int kHeight, int kWidth>
struct alignas(64) Block {
  float at[kHeight][kWidth], gap[16];
};

template <int kLanes>
struct Simd {
  typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  static Vector& at(float* address) { return *reinterpret_cast<Vector*>(address); }
};

// Calls store(a, b, (M X Mᵀ)[a][b]) for X[i][j] = load(i, j). Going back, M is the transform's transpose.
template <class Vector, int kPoints, int kSide, bool kBack, class Load, class Store>
void transform(const Load& load, const Store& store) {
  static constexpr Transform<kPoints, kSide> m;
  constexpr int kFrom = kBack ? kPoints : kSide, kTo = kBack ? kSide : kPoints;
  const auto apply = [](const Vector(&from)[kFrom], int to, Vector& sum) {
    sum = -Vector{};  // Unlike 0, the compiler may leave out adding −0.
    RELFAST_UNROLLED for (int i = 0; i < kFrom; ++i) {
      if (const float factor = kBack ? m.at[i][to] : m.at[to][i]) sum += factor * from[i];
    }
  };
  Vector half[kTo][kFrom], line[kFrom], result;
  RELFAST_UNROLLED for (int i = 0; i < kFrom; ++i) {
    RELFAST_UNROLLED for (int j = 0; j < kFrom; ++j) line[j] = load(i, j);
    RELFAST_UNROLLED for (int b = 0; b < kTo; ++b) apply(line, b, half[b][i]);
  }
  RELFAST_UNROLLED for (int b = 0; b < kTo; ++b) {
    RELFAST_UNROLLED for (int a = 0; a < kTo; ++a) {
      apply(half[b], a, result);
      store(a, b, result);
    }
  }
}

// Moves part of the maps to a block, or back. On the way back, a pixel starts from the bias.
template <int kLanes, int kPoints, int kSide, bool kBack, class Block>
void move(const Maps maps, Range rows, Range columns, Block* block, float* bias = nullptr) {
  using S = Simd<kLanes>;
  using Vector = typename S::Vector;
  // The padding's zeros, or where its share is dropped.
  alignas(64) float outside[std::max(kRows, kColumns)] = {};
  const int64_t step = maps.stride, next_column = step * maps.channels, next_row = next_column * maps.width;
  for (int64_t done = 0, length; done < columns.count; done += length) {
    const int64_t phase = (columns.first + done) / maps.channels, channel = (columns.first + done) % maps.channels;
    const int64_t top = phase / step - maps.padding, left = phase % step - maps.padding;
    length = std::min(columns.count - done, maps.channels - channel);
    Tile tile = maps.tile(rows.first);
    for (int64_t row = 0; row < rows.count; ++row, tile = maps.after(tile)) {
      const int64_t y = top + tile.down * kTile * step, x = left + tile.across * kTile * step;
      const int64_t corner = ((tile.image * maps.height + y) * maps.width + x) * maps.channels + channel;
      float* pixels[kSide][kSide];
      RELFAST_UNROLLED for (int i = 0; i < kSide; ++i) {
        RELFAST_UNROLLED for (int j = 0; j < kSide; ++j) {
          // A weight has no padding, and fills its tile.
          const bool is_inside = kSide < kTile || maps.has(y + i * step, x + j * step);
          pixels[i][j] = is_inside ? maps.values + (corner + i * next_row + j * next_column) : outside;
        }
      }
      for (int64_t c = 0; c < length; c += kLanes) {
        const auto point = [&](int a, int b) -> Vector& { return S::at(&block[a * kPoints + b].at[row][done + c]); };
        const auto pixel = [&](int i, int j) -> Vector& { return S::at(pixels[i][j] + c); };
        if constexpr (kBack) {
          Vector start = {};
          if (bias) start = S::at(bias + channel + c);
          transform<Vector, kPoints, kSide, true>(point, [&](int i, int j, const Vector& value) {
            // Tiles come in order, so an earlier one has written where they overlap.
            const bool is_written = (i < kSide - kTile && tile.down) || (j < kSide - kTile && tile.across);
            pixel(i, j) = value + (is_written ? pixel(i, j) : start);
          });
        } else {
          transform<Vector, kPoints, kSide, false>(pixel,
                                                   [&](int a, int b, const Vector& value) { point(a, b) = value; });
        }
      }
    }
  }
}

// c += a b at one point, with a's entry (row, k) at a[row * kNextRow + k * kNextK]. Rows are rounded up.
template <int kLanes, int kNextRow, int kNextK>
void multiply(const float* a, float* b, float* c, int64_t rows, int64_t columns, int64_t depth, bool adds) {
  using S = Simd<kLanes>;
  constexpr int kVectors = 2, kGroup = kLanes / kVectors;  // The sums then fill half of the registers.
  for (int64_t row = 0; row < rows; row += kGroup) {
    for (int64_t column = 0; column < columns; column += kVectors * kLanes) {
      typename S::Vector sums[kGroup][kVectors] = {};
      const float* from_a = a + row * kNextRow;
      float *from_b = b + column, *to = c + row * kColumns + column;
      RELFAST_UNROLLED for (int r = 0; r < kGroup; ++r) {
        RELFAST_UNROLLED for (int v = 0; v < kVectors * kLanes; v += 16) __builtin_prefetch(to + r * kColumns + v, 1);
      }
#pragma GCC unroll 2
      for (int64_t k = 0; k < depth; ++k, from_a += kNextK, from_b += kColumns) {
        RELFAST_UNROLLED for (int r = 0; r < kGroup; ++r) {
          RELFAST_UNROLLED for (int v = 0; v < kVectors; ++v) {
            sums[r][v] += from_a[r * kNextRow] * S::at(from_b + v * kLanes);
          }
        }
      }
      RELFAST_UNROLLED for (int r = 0; r < kGroup; ++r) {
        RELFAST_UNROLLED for (int v = 0; v < kVectors; ++v) {
          if (adds) sums[r][v] += S::at(to + r * kColumns + v * kLanes);
          S::at(to + r * kColumns + v * kLanes) = sums[r][v];
        }
      }
    }
  }
}

enum class Pass { Forward, Input, Weight };

// A thread's memory.
struct Scratch {
  union {
    Block<kRows, kDepth> a[kMostPoints * kMostPoints];
    Block<kDepth, kRows> a_transposed[kMostPoints * kMostPoints];
  };
  Block<kDepth, kColumns> b[kMostPoints * kMostPoints];
  Block<kRows, kColumns> c[kMostPoints * kMostPoints];
};

// Part of c = a b, or for the weight's gradient of c = aᵀ b.
struct Product {
  Maps a, b, c;
  float* bias;
  Range rows, columns, depth;
};

template <int kLanes, int kPoints, Pass kPass>
void compute(const Product& product, Scratch& scratch) {
  constexpr int kInput = kPoints, kWeight = kPoints - kTile + 1, kResult = kTile;  // The sides of their tiles.
  constexpr int kA = kPass == Pass::Forward ? kInput : kResult, kB = kPass == Pass::Weight ? kInput : kWeight;
  constexpr int kC = kPass == Pass::Forward ? kResult : kPass == Pass::Input ? kInput : kWeight;
  const Range columns = product.columns;
  for (int64_t row = 0; row < product.rows.count; row += kRows) {
    const Range rows{product.rows.first + row, std::min<int64_t>(kRows, product.rows.count - row)};
    for (int64_t k = 0; k < product.depth.count; k += kDepth) {
      const Range depth{product.depth.first + k, std::min<int64_t>(kDepth, product.depth.count - k)};
      if constexpr (kPass == Pass::Weight) {
        move<kLanes, kPoints, kA, false>(product.a, depth, rows, scratch.a_transposed);
      } else {
        move<kLanes, kPoints, kA, false>(product.a, rows, depth, scratch.a);
      }
      move<kLanes, kPoints, kB, false>(product.b, depth, columns, scratch.b);
      for (int p = 0; p < kPoints * kPoints; ++p) {
        constexpr bool kTurned = kPass == Pass::Weight;
        multiply<kLanes, kTurned ? 1 : kDepth, kTurned ? kRows : 1>(
            kTurned ? *scratch.a_transposed[p].at : *scratch.a[p].at, *scratch.b[p].at, *scratch.c[p].at, rows.count,
            columns.count, depth.count, k > 0);
      }
    }
    move<kLanes, kPoints, kC, true>(product.c, rows, columns, scratch.c, product.bias);
  }
}

}  // namespace relfast::winograd
