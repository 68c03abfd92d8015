// What a kernel is given: its arrays and settings, threads, and scratch memory.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

namespace jnd {

// A dense row-major array. An operand that is absent has no elements, and null data.
struct Array {
  void* data;
  const Index* shape;
  Index rank, element_bytes;

  // The number of elements in the axes from `begin` on.
  Index size(Index begin = 0) const {
    Index count = 1;
    for (Index a = begin; a < rank; a++) count *= shape[a];
    return count;
  }
  // The length of one of three spatial axes. An NC... array of lower rank lacks the first ones.
  Index spatial(Index axis) const { return axis + rank < 5 ? 1 : shape[axis + rank - 3]; }
  float* floats() const { return static_cast<float*>(data); }
};

class Threads {
 public:
  Threads(void* pool, Index count) : pool_(pool), count_(count) {}

  Index count() const { return count_; }

  // Calls job(i) for every i below `jobs`. No result may depend on which thread runs which.
  template <class F>
  void run(Index jobs, const F& job) const {
    run(jobs, [](const void* f, Index i) { (*static_cast<const F*>(f))(i); }, &job);
  }

  // Calls f(begin, end) over pieces of a range, each of whose items takes about `cost` cycles.
  template <class F>
  void run_range(Index items, Index cost, const F& f) const {
    const Index jobs = std::clamp<Index>(items * cost / 20000, 1, std::min(items, 8 * count_));
    run(jobs, [&](Index i) { f(items * i / jobs, items * (i + 1) / jobs); });
  }

  // Into how many parts to cut each of `jobs` equal jobs, so that no thread is left idle.
  Index parts(Index jobs, Index least, Index most) const {
    Index parts = least;
    while (parts < most && jobs * parts % count_ && jobs * parts < 6 * count_) parts++;
    return parts;
  }

 private:
  void run(Index jobs, void (*call)(const void*, Index), const void* job) const;

  void* pool_;
  Index count_;
};

// The Python side has checked every shape, and passes no array that is empty by accident.
struct Call {
  std::vector<Array> inputs, outputs;
  const Index* ints;
  const float* reals;
  Threads threads;
};

// Uninitialised floats that the thread keeps for its next job, which spares it the page faults.
class Scratch {
 public:
  explicit Scratch(Index size);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  operator float*() const { return data_; }

 private:
  float* data_;
};

// Part `i` of a range that is cut into `parts`, at multiples of `unit`.
struct Range {
  Index begin, size;

  Range(Index length, Index parts, Index i, Index unit = 1) {
    const Index units = ceil_div(length, unit);
    begin = units * i / parts * unit;
    size = std::min(length, units * (i + 1) / parts * unit) - begin;
  }
  Index end() const { return begin + size; }
};

void attention(const Call&);
void attention_backward(const Call&);
void cache_attention(const Call&);
void cache_write(const Call&);
void channel_norm(const Call&);
void channel_norm_backward(const Call&);
void conv(const Call&);
void conv_weights(const Call&);
void few_rows(const Call&);
void max_pool(const Call&);
void max_pool_backward(const Call&);
void recurrence(const Call&);
void recurrence_backward(const Call&);
void resample(const Call&);
void row_norm(const Call&);
void row_norm_backward(const Call&);
void transposed(const Call&);

}  // namespace jnd
