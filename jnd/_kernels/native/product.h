// The matrix product under every op: C = A B, where A has rows by depth and B depth by columns.
//
// An engine multiplies operands that are packed in its own format, and always sums in float32.
// `gemm` is one thread's product of blocks that fit in cache, and `multiply` is that of whole
// arrays.
#pragma once

#include "ahead.h"
#include "epilogue.h"

namespace jnd {

// The vector engine works on this many rows at once, by this many columns.
constexpr Index kTileRows = 6;
constexpr Index kTileColumns = (kRegisters - 1) / (kTileRows + 1) * kLanes;
// B is packed in panels of this many columns, so that each step of the depth is one cache line.
constexpr Index kPanel = 16;

struct Sizes {
  Index rows, columns, depth;

  Index work() const { return rows * columns * depth; }
};

// What the operands may be rounded to: nothing, the sum of two bfloat16s, or one bfloat16.
enum class Precision { kWhole, kSplit, kHalf };

// The precision for an op with this input, by the call's setting `exact`.
Precision precision_for(const Call& call, Floats input);

// An operand where it lies, in runs that are its rows, or if `transposed` its columns.
struct Matrix {
  Floats data;
  Index step;  // Between runs.
  bool transposed = false;
  const Index* starts = nullptr;  // Those of the runs, in place of a step.
  const Index* places = nullptr;  // For A in the vector engine alone: the offsets within a run.

  Floats run(Index i) const { return data + (starts ? starts[i] : i * step); }
  // The part that begins at this row and column.
  Matrix from(Index row, Index column) const {
    if (transposed) std::swap(row, column);
    return {data + (column + (starts ? 0 : row * step)), step, transposed,
            starts ? starts + row : starts};
  }
  // Lists the first rows and columns of one that has a step.
  void fetch(Ahead& ahead, Index rows, Index columns) const {
    ahead.add(data, transposed ? rows : columns, transposed ? columns : rows, step);
  }
};

// C's rows must have room for the columns rounded up to kLanes.
struct Target {
  float* data;
  Index pitch;
  bool add = false;
  const float* bias = nullptr;  // Without `add`, an engine adds this to each row.
  Ahead* ahead = nullptr;
};

// What a word of 32 bits holds: a float, or two bfloat16s that are neighbours in depth. Split
// operands are pairs too, and have a second array with what rounding left out of the first.
enum class Format { kFloats, kPairs, kSplit };

// A packed operand. A has rows of words. B has panels, each with kPanel words for a step of depth.
struct Words {
  const float* data;
  Index step;        // Between A's rows, or B's panels.
  Index second = 0;  // From a split operand's first array to its second.
};

struct Engine {
  Format left, right;
  Index rows;  // Those that it takes at once. The packed A needs room for a multiple of them.
  Index unit;  // The packed depth is a multiple of this.
  void (*multiply)(Sizes sizes, const Words& a, const Words& b, Target c);

  // The words that this depth takes, in one row of A or column of B.
  Index words(Format format, Index depth) const {
    return round_up(depth, unit) / (format == Format::kFloats ? 1 : 2);
  }
  Index parts() const { return left == Format::kSplit ? 2 : 1; }
  Index left_room(Index count, Index depth) const {
    return parts() * round_up(count, rows) * row_pitch(words(left, depth));
  }
  Index right_room(Index columns, Index depth) const {
    return parts() * round_up(columns, kPanel) * words(right, depth);
  }

  // These give null data if a split operand has an infinity or a NaN, which it cannot hold.
  Words pack_left(const Matrix& a, Index rows, Index depth, float* room) const;
  Words pack_right(const Matrix& b, Index columns, Index depth, float* room) const;
};

// One for each instruction set, or null where the machine lacks it. Vectors multiply floats, by
// floats or by pairs.
const Engine* with_vectors(Format right);
const Engine* with_avx512_bf16();
const Engine* with_amx(Format both);

// The quickest engine for a product of about these sizes, whose B has this type.
const Engine& engine_for(Sizes sizes, Precision precision, Type right = Type::kFloat32);
inline bool has_matrix_unit(Sizes sizes, Precision precision) {
  return engine_for(sizes, precision).left != Format::kFloats;
}

// It packs both operands. False if one cannot be split.
bool gemm_by(const Engine& engine, Sizes sizes, const Matrix& a, const Matrix& b, Target c);
// Without a matrix unit nothing is packed. Both must then be float32, and B not transposed.
void gemm(Sizes sizes, const Matrix& a, const Matrix& b, Target c, Precision precision);

// For an epilogue that `clamps`, applied in the vector registers. It has a scale and a shift for
// each row. `sums` is only read, and the columns must fill whole vectors.
struct Clamped {
  Target sums;
  Epilogue epilogue;
  Index pitch;
  const float *scale, *shift;
};

void gemm_in_place(Sizes sizes, const Matrix& a, const Matrix& b, Target c);
void gemm_in_place(Sizes sizes, const Matrix& a, const Matrix& b, const Clamped& c);

// A call's `bias` and then its `scale`, for each of `count` columns, as a scale and then a shift.
struct Columns {
  const Widened scale, bias;
  const Scratch scaled;
  const float* shift;

  Columns(const Call& call, Index count)
      : scale(call.array("scale")),
        bias(call.array("bias")),
        scaled(scale && bias ? count : 0),
        shift(scale && bias ? &scaled[0] : bias) {
    for (Index j = 0; scale && bias && j < count; j++) scaled[j] = bias[j] * scale[j];
  }
};

// A batch of products of whole arrays. The result is dense, and so is each matrix of A and B.
struct Problem {
  Sizes sizes;
  Index batch;
  Matrix a, b;
  bool packed;  // Whether B is in panels already: of floats, or for bfloat16 of pairs.
  Precision precision;
  Epilogue epilogue;
  const float *scale, *shift;  // One for each column, or null.

  // Writes a piece of one row. It may overwrite `sums`, and twice as much of `spare`.
  void write(Index row, Index column, float* sums, Index length, float* spare,
             bool shifted = false) const {
    (epilogue + (row * sizes.columns + column))
        .write(sums, length, {1, scale ? scale + column : scale},
               {0, shift && !shifted ? shift + column : nullptr}, spare);
  }
};

void multiply(const Threads& threads, const Problem& problem);

}  // namespace jnd
