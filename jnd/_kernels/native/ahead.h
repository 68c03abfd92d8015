// Fetching the operands of the next product into the second cache, during this one.
#pragma once

#include <limits>

#include "floats.h"

namespace jnd {

// A core can wait for only a dozen cache lines at once, and stalls if it is asked for more. So a
// product asks for them a few at a time, evenly over its work.
class Ahead {
 public:
  // `work` counts the multiply-adds during which to fetch.
  explicit Ahead(Index work) : work_(work) {}

  // Some runs of `length` elements, `step` apart. Null data is left out.
  void add(Floats first, Index length, Index runs = 1, Index step = 0) {
    if (!first || length <= 0 || runs <= 0 || count_ == kMost) return;
    if (step <= length && runs > 1) length += (runs - 1) * step, runs = 1;
    const Index bytes = first.bytes();
    regions_[count_++] = {uintptr_t(first.words()), length * bytes, runs, step * bytes};
    lines_ += runs * (length * bytes / 64 + 1);
    price_ = work_ / lines_ + 1;
  }

  // An engine calls this as it goes, with the multiply-adds that it does next.
  JND_INLINE void fetch(Index work) {
    for (credit_ += work; credit_ >= price_; credit_ -= price_, at_ += 64) {
      if (at_ >= end_) {
        if (next_ == count_) return void(price_ = kNever);
        Region& region = regions_[next_];
        at_ = region.start / 64 * 64, end_ = region.start + region.bytes;
        region.start += region.step;
        next_ += --region.runs == 0;
      }
      __builtin_prefetch(reinterpret_cast<const void*>(at_), 0, 2);
    }
  }

 private:
  struct Region {
    uintptr_t start;
    Index bytes, runs, step;
  };
  static constexpr Index kMost = 8, kNever = std::numeric_limits<Index>::max();

  uintptr_t at_ = 0, end_ = 0;
  Index work_, credit_ = 0, price_ = kNever, lines_ = 0, count_ = 0, next_ = 0;
  Region regions_[kMost];
};

}  // namespace jnd
