// What a kernel is given: its arrays and settings, threads, and scratch memory.
#pragma once

#include <algorithm>
#include <string_view>
#include <vector>

#include "floats.h"

namespace jnd {

// Ends the call with an error that XLA raises. Only the calling thread may use it.
[[noreturn]] void fail(std::string_view problem, std::string_view name);

// A dense row-major array. One that is absent has no elements, and null data.
struct Array {
  std::string_view name;
  void* data = nullptr;
  Type type = Type::kFloat32;
  const Index* shape = nullptr;
  Index rank = 0, element_bytes = 0;

  // The number of elements in the axes from `begin` on.
  Index size(Index begin = 0) const {
    Index count = data != nullptr;
    for (Index a = begin; a < rank; a++) count *= shape[a];
    return count;
  }
  // The length of one of three spatial axes. An NC... array of lower rank lacks the first ones.
  Index spatial(Index axis) const { return axis + rank < 5 ? 1 : shape[axis + rank - 3]; }

  Floats floats() const { return {as<void>(type <= Type::kFloat16), type}; }
  float* float32() const { return as<float>(type == Type::kFloat32); }
  int32_t* int32() const { return as<int32_t>(type == Type::kInt32); }
  const uint8_t* booleans() const { return as<uint8_t>(type == Type::kBool); }

 private:
  template <class T>
  T* as(bool fits) const {
    if (data && !fits) fail("has the wrong dtype for", name);
    return static_cast<T*>(data);
  }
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
    Index jobs = std::max<Index>(items * cost / 20000, 1);
    jobs = std::min({jobs > count_ ? round_up(jobs, count_) : jobs, items, 8 * count_});
    run(jobs, [&](Index i) { f(items * i / jobs, items * (i + 1) / jobs); });
  }

  // Calls job(step * parts + part) for each part of each step, and begins no step before the last
  // has ended. A thread tends to keep its part, and with it its cache.
  template <class F>
  void run_steps(Index steps, Index parts, const F& job) const {
    run_steps(steps, parts, [](const void* f, Index i) { (*static_cast<const F*>(f))(i); }, &job);
  }

  // Into how many parts to cut each of `jobs` equal jobs, so that no thread is left idle.
  Index parts(Index jobs, Index least, Index most) const {
    Index parts = least;
    while (parts < most && jobs * parts % count_ && jobs * parts < 6 * count_) parts++;
    return parts;
  }

 private:
  using Job = void (*)(const void*, Index);
  void run(Index jobs, Job call, const void* job) const;
  void run_steps(Index steps, Index parts, Job call, const void* job) const;

  void* pool_;
  Index count_;
};

// The arguments, by the names that Python gave them. It is an error to ask for a name that Python
// left out, or to leave one unread. Python has checked the shapes.
class Call {
 public:
  Call(std::vector<Array> arrays, const void* settings, Threads threads)
      : threads(threads), arrays_(std::move(arrays)), settings_(settings) {}

  const Array& array(std::string_view name) const;
  Floats floats(std::string_view name) const { return array(name).floats(); }
  Index integer(std::string_view name) const;
  const Index* integers(std::string_view name) const;
  float real(std::string_view name) const;
  std::string_view text(std::string_view name) const;
  // Which of the options a text is.
  Index choice(std::string_view name, std::initializer_list<std::string_view> options) const;
  void check_all_read() const;

  const Threads threads;

 private:
  template <class T>
  T setting(std::string_view name) const;

  const std::vector<Array> arrays_;
  const void* settings_;
  mutable uint64_t arrays_read_ = 0;
  mutable std::vector<std::string_view> settings_read_;
};

bool add_kernel(std::string_view name, void (*kernel)(const Call&));

// Begins the definition of a kernel that Python can call by this name.
#define JND_KERNEL(name)                                                         \
  static void run_##name(const Call& call);                                      \
  [[maybe_unused]] static const bool has_##name = add_kernel(#name, run_##name); \
  static void run_##name(const Call& call)

// Uninitialised floats that the thread keeps for its next job, which spares it the page faults.
// They must be released in the reverse of the order in which they were made.
class Scratch {
 public:
  explicit Scratch(Index size);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  operator float*() const { return data_; }
  operator Floats() const { return data_; }

 private:
  float* data_;
};

// A whole small array as float32, or null if it is absent.
class Widened {
 public:
  explicit Widened(const Array& x)
      : spare_(x.floats().is_half() ? x.size() : 0), data_(x.floats().view(spare_, x.size())) {}

  operator const float*() const { return data_; }

 private:
  const Scratch spare_;
  const float* data_;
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

// The floats that one core's cache of level 1 or 2 holds.
Index cache_floats(int level);

// Writes the sum of `count` arrays, which lie one after another and are overwritten.
void add_shares(const Threads& threads, Floats to, float* shares, Index count, Index size);

}  // namespace jnd
