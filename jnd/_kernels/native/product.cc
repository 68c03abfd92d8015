// Choosing an engine, and cutting a product into blocks for the caches and jobs for the threads.
#include "product.h"

#include <cmath>
#include <cstdio>

#include "moves.h"

namespace jnd {
namespace {

// `engine`, if it gives what the vectors give for a product with ragged edges. Else null.
const Engine* checked(const Engine* engine) {
  if (!engine) return nullptr;
  constexpr Sizes kSizes{53, 48, 71};
  constexpr Index kPitch = 80, kSize = kPitch * kPitch;
  const Scratch numbers(kSize), got(kSize), wanted(kSize);
  // Small whole numbers are exact in bfloat16, and the split has to keep a fraction as well.
  for (Index i = 0; i < kSize; i++) {
    numbers[i] = got[i] = wanted[i] = i * i % 23 - 11 + (engine->parts() > 1) * (i % 7) / 512.0f;
  }
  const Matrix a{numbers, kPitch}, b{numbers + 3, kPitch - 1};
  gemm_in_place(kSizes, a, b, {wanted, kPitch, true});
  gemm_by(*engine, kSizes, a, b, {got, kPitch, true});
  for (Index i = 0; i < kSize; i++) {
    if (std::abs(got[i] - wanted[i]) < 0.02f) continue;
    std::fputs("jnd: this processor's bfloat16 products are wrong, so they are not used\n", stderr);
    return nullptr;
  }
  return engine;
}

struct Blocking {
  const Engine& engine;
  Index depth;    // That of one pass.
  Index columns;  // Those of a block of B, which stays in the second cache.

  Blocking(const Engine& engine, const Problem& p) : engine(engine) {
    const Sizes& sizes = p.sizes;
    const Index each = engine.right_room(kPanel, 64) / kPanel;  // Words for a depth of 64.
    // Vectors keep a band of A in the first cache. Tiles, and a few rows, gain more from long
    // passes.
    const bool long_passes = engine.rows > kTileRows || sizes.rows <= 8 * kTileRows;
    Index most = long_passes ? cache_floats(2) / each : cache_floats(1) / 16;
    // Each step of such an operand's depth is on another page, and few pages are at hand at once.
    if (engine.rows == kTileRows && (p.a.transposed || !(p.packed || p.b.transposed))) most = 256;
    depth = round_up(ceil_div(sizes.depth, ceil_div(sizes.depth, most)), 32);
    // The next block is fetched meanwhile, and both have to fit. Few rows fetch all of it early.
    const Index room = cache_floats(2) * (sizes.rows <= 8 * kTileRows ? 2 : 6) / 16;
    columns = std::clamp<Index>(room / (each * depth / 64) / 64 * 64, 64, 1024);
  }
};

// Some columns of B, over one pass.
Words right_block(const Problem& p, const Engine& engine, const Matrix& b, Index first,
                  Index column, Sizes block, float* room) {
  if (!p.packed) return engine.pack_right(b.from(first, column), block.columns, block.depth, room);
  const Format stored = b.data.is_half() ? Format::kPairs : Format::kFloats;
  const Index terms = b.data.is_half() ? 2 : 1, step = p.sizes.depth / terms * kPanel;
  const float* panels = b.data.words() + column / kPanel * step + first / terms * kPanel;
  if (stored == engine.right) return {panels, step};
  const Index each = engine.right_room(kPanel, block.depth);
  Words words{room, each};
  for (Index j = 0; j * kPanel < block.columns; j++, panels += step, room += each) {
    if (stored == Format::kFloats) {  // For tiles. Each panel is a matrix of its own.
      const Words one = engine.pack_right({panels, kPanel}, kPanel, block.depth, room);
      if (!one.data) return one;
      words.second = one.second;
      continue;
    }
    for (Index i = 0; i < each / 2; i += kLanes) {
      const Bits pairs = (Bits)load(panels + i);
      float* to = room + i / kPanel * kPanel + i;
      store(to, (Vec)(pairs << 16));
      store(to + kPanel, (Vec)(pairs & 0xffff0000u));
    }
  }
  return words;
}

// Lists a share of the memory from which `right_block` takes a block.
void fetch_right(Ahead& ahead, const Problem& p, const Matrix& b, Index first, Index column,
                 Sizes block, Index shares, Index share) {
  if (p.packed) {
    const Range panels(ceil_div(block.columns, kPanel), shares, share);
    const Index step = p.sizes.depth * kPanel;
    ahead.add(b.data + ((column / kPanel + panels.begin) * step + first * kPanel),
              block.depth * kPanel, panels.size, step);
  } else if (b.transposed) {
    const Range some(block.columns, shares, share);
    b.from(first, column + some.begin).fetch(ahead, block.depth, some.size);
  } else {
    const Range some(block.depth, shares, share);
    b.from(first + some.begin, column).fetch(ahead, some.size, block.columns);
  }
}

// Some rows and columns of one matrix. False if an operand cannot be split.
bool job(const Problem& p, const Blocking& blocking, Index matrix, Range rows, Range columns) {
  const Engine& engine = blocking.engine;
  const Sizes& all = p.sizes;
  Matrix a = p.a.from(rows.begin, 0), b = p.b;
  a.data = a.data + matrix * all.rows * all.depth;
  b.data = b.data + matrix * all.columns * all.depth;
  const Index top = matrix * all.rows + rows.begin, depth = std::min(blocking.depth, all.depth);
  const Index blocks = ceil_div(columns.size, blocking.columns);
  const Index width = round_up(ceil_div(columns.size, blocks), blocks > 1 ? 64 : kPanel);
  // Sums wait for the next pass in the result, if that can hold them.
  const bool in_result = !p.epilogue.result.is_half() && all.columns % kLanes == 0;
  const bool waits = all.depth > depth, shifts = p.shift && !p.scale && all.columns % kLanes == 0;
  const bool is_done = in_result && p.epilogue.is_plain() && !p.scale;
  // A is packed a slab of rows at a time, and the epilogue follows each slab while it is in cache.
  const Index height = engine.rows > kTileRows ? engine.rows
                       : a.transposed          ? 3 * kPanel
                                               : 3 * kTileRows;
  const Index slabs = ceil_div(rows.size, height), slab_room = engine.left_room(height, depth);
  const auto slab_at = [&](Index s) {
    return Range(rows.size, slabs, s, a.transposed ? height : engine.rows);
  };
  const Index pitch = in_result ? all.columns : row_pitch(waits ? columns.size : width);
  const Scratch left_room(slab_room * (blocks > 1 ? slabs : 1)),
      right_room(engine.right_room(width, depth));
  const Scratch sums(in_result ? 0 : pitch * (waits ? rows.size : height)), spare(2 * width);
  const auto sums_at = [&](Index row, Index column) {
    return in_result ? p.epilogue.result.words() + (top + row) * pitch + column
           : waits   ? sums + row * pitch + (column - columns.begin)
                     : sums;
  };
  // The next block of B is fetched during the last slabs, or else A would push it out again.
  const Index fetching = std::min<Index>(slabs, 144 / height);
  std::vector<Words> lefts(slabs);

  for (Index first = 0; first < all.depth; first += depth) {
    const Index length = std::min(depth, all.depth - first);
    const bool last = first + length == all.depth;
    for (Index column = columns.begin; column < columns.end(); column += width) {
      const Index count = std::min(width, columns.end() - column);
      const Words right = right_block(p, engine, b, first, column, {0, count, length}, right_room);
      if (!right.data) return false;
      const bool ends_pass = column + count == columns.end();
      const Index next_first = ends_pass ? first + length : first,
                  next_column = ends_pass ? columns.begin : column + count;
      const Sizes next_block{0, std::min(width, columns.end() - next_column),
                             std::min(depth, all.depth - next_first)};
      for (Index s = 0; s < slabs; s++) {
        const Range slab = slab_at(s), next = slab_at((s + 1) % slabs);
        if (column == columns.begin) {
          lefts[s] = engine.pack_left(a.from(slab.begin, first), slab.size, length,
                                      left_room + (blocks > 1) * s * slab_room);
          if (!lefts[s].data) return false;
        }
        const Sizes sizes{slab.size, count, length};
        Ahead ahead(sizes.work());
        const bool wraps = s + 1 == slabs;
        if (wraps ? ends_pass : column == columns.begin) {
          a.from(next.begin, wraps ? next_first : first)
              .fetch(ahead, next.size, wraps ? next_block.depth : length);
        } else if (slabs > 4) {
          const Words& left = lefts[(s + 1) % slabs];
          ahead.add(left.data, engine.words(engine.left, length), next.size, left.step);
        }
        if (s + fetching >= slabs)
          fetch_right(ahead, p, b, next_first, next_column, next_block, fetching,
                      s + fetching - slabs);
        if (!wraps && (in_result || waits))
          ahead.add(sums_at(next.begin, column), count, next.size, pitch);
        if (last)
          (p.epilogue + ((top + slab.begin) * all.columns + column))
              .fetch(ahead, count, slab.size, all.columns);
        float* to = sums_at(slab.begin, column);
        engine.multiply(
            sizes, lefts[s], right,
            {to, pitch, first > 0, shifts && !first ? p.shift + column : nullptr, &ahead});
        for (Index i = 0; !is_done && last && i < slab.size; i++) {
          p.write(top + slab.begin + i, column, to + i * pitch, count, spare, shifts);
        }
      }
    }
  }
  return true;
}

}  // namespace

Precision precision_for(const Call& call, Floats input) {
  const Precision asked = call.integer("exact") ? Precision::kWhole : Precision::kSplit;
  return input.type() == Type::kBFloat16 ? Precision::kHalf : asked;
}

const Engine& engine_for(Sizes sizes, Precision precision, Type right) {
  static const Engine* const dots = checked(with_avx512_bf16());
  static const Engine* const tiles = checked(with_amx(Format::kPairs));
  static const Engine* const split = checked(with_amx(Format::kSplit));
  // Below these sizes, packing costs more than the quicker instructions save.
  const Index least = std::min(sizes.rows, sizes.columns);
  const bool halves = right == Type::kBFloat16;
  if (precision == Precision::kHalf && sizes.depth >= 16) {
    if (tiles && least >= (halves ? 4 : 12)) return *tiles;
    if (dots && !tiles && (halves || least >= 24)) return *dots;
  }
  if (precision == Precision::kSplit && split && least >= 16 && sizes.depth >= 32) return *split;
  // Many rows are quicker with B widened once, than with each tile widening it.
  return *with_vectors(halves && sizes.rows <= 2 * kTileRows ? Format::kPairs : Format::kFloats);
}

bool gemm_by(const Engine& engine, Sizes sizes, const Matrix& a, const Matrix& b, Target c) {
  const Scratch left_room(engine.left_room(sizes.rows, sizes.depth));
  const Scratch right_room(engine.right_room(sizes.columns, sizes.depth));
  const Words left = engine.pack_left(a, sizes.rows, sizes.depth, left_room);
  const Words right = engine.pack_right(b, sizes.columns, sizes.depth, right_room);
  if (left.data && right.data) engine.multiply(sizes, left, right, c);
  return left.data && right.data;
}

void gemm(Sizes sizes, const Matrix& a, const Matrix& b, Target c, Precision precision) {
  const Engine& engine = engine_for(sizes, precision);
  if (engine.left != Format::kFloats && !a.places && gemm_by(engine, sizes, a, b, c)) return;
  if (a.data.is_half() || (a.starts && !a.places)) {
    gemm_by(*with_vectors(Format::kFloats), sizes, a, b, c);
  } else {
    gemm_in_place(sizes, a, b, c);
  }
}

void multiply(const Threads& threads, const Problem& p) {
  const Sizes& all = p.sizes;
  const Engine* engine = &engine_for(all, p.precision, p.b.data.type());
  const Blocking by_vectors(engine_for(all, Precision::kWhole, p.b.data.type()), p);
  // Stored pairs are read as they are, so tiles need a depth that fills them.
  if (p.packed && p.b.data.is_half() && (all.depth % engine->unit || engine->parts() > 1))
    engine = &by_vectors.engine;
  const Blocking blocking(*engine, p);

  // A job packs its own rows of A and columns of B, so each cut repeats some packing. These are
  // its costs for an element, in multiply-adds.
  // Cutting across also makes a core read rows that another has just written.
  const Index left_cost = p.a.transposed ? 24 : 32;
  const Index right_cost = p.packed ? 3 : 12;
  const Index cycles =
      all.rows * all.columns * all.depth / (2 * kLanes) + all.columns * all.depth / 2;
  const Index count = std::min(threads.count(), ceil_div(p.batch * cycles, 20000));
  Index tall = ceil_div(all.rows, 16 * cache_floats(2) / 4 / blocking.depth), wide = 1;
  if (blocking.depth < all.depth) wide = ceil_div(all.columns * ceil_div(all.rows, tall), 1 << 21);
  const Index most_tall = ceil_div(all.rows, 4 * kTileRows + engine->rows),
              most_wide = ceil_div(all.columns, 64);
  wide = std::min(wide, most_wide);
  while (count > 1) {
    const Index jobs = p.batch * tall * wide;
    const Index costs[] = {all.rows * left_cost * wide, all.columns * right_cost * tall};
    // Further jobs even out threads that are held up, which is worth a little packing.
    const bool is_cheap = 50 * std::min(costs[0], costs[1]) < all.rows * all.columns;
    if (jobs >= 6 * count || (jobs % count == 0 && !is_cheap)) break;
    const bool across = costs[0] <= costs[1];
    if (wide < most_wide && (across || tall >= most_tall)) {
      wide++;
    } else if (tall < most_tall) {
      tall++;
    } else {
      break;
    }
  }
  threads.run_range(p.batch * tall * wide, cycles / (tall * wide) + 200,
                    [&](Index begin, Index end) {
                      for (Index i = begin; i < end; i++) {
                        const Range rows(all.rows, tall, i / wide % tall, engine->rows),
                            columns(all.columns, wide, i % wide, kPanel);
                        if (!job(p, blocking, i / wide / tall, rows, columns))
                          job(p, by_vectors, i / wide / tall, rows, columns);
                      }
                    });
}

}  // namespace jnd
