// The one file that knows XLA: its thread pool, and the entry point that it calls.
#include "runtime.h"

#include <atomic>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <thread>
#include <unordered_map>

#ifdef __APPLE__
#include <sys/sysctl.h>
#elif __has_include(<sys/mman.h>)
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jnd {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr Index kMostKept = 0;  // A block of the exact size lets the sanitizer see an overrun.
#else
constexpr Index kMostKept = Index{4} << 20;
#endif
constexpr std::align_val_t kAlignment{64};

struct Release {
  void operator()(float* p) const { ::operator delete(p, kAlignment); }
};

struct Slot {
  std::unique_ptr<float, Release> data;
  Index size = -1;
};

struct alignas(64) Counter {
  std::atomic<Index> value{0};
};

// The core that this thread is on, or else a number of the thread's own.
Index core() {
#ifdef __linux__
  if (const int found = sched_getcpu(); found >= 0) return found;
#endif
  static std::atomic<Index> threads{0};
  thread_local const Index own = threads++;
  return own;
}

// Scratch blocks nest, so each depth has a slot.
thread_local std::vector<Slot> slots;
thread_local size_t depth = 0;

std::unordered_map<std::string_view, void (*)(const Call&)>& kernels() {
  static std::unordered_map<std::string_view, void (*)(const Call&)> all;
  return all;
}

Type type_of(const ffi::AnyBuffer& buffer) {
  constexpr ffi::DataType kKnown[] = {ffi::F32, ffi::BF16, ffi::F16, ffi::S32, ffi::PRED};
  return Type(std::find(kKnown, std::end(kKnown), buffer.element_type()) - kKnown);
}

// XLA gets its scratch memory from the system anew for each call, and faulting that in 4 KiB at a
// time can take longer than the arithmetic. NumPy gives the same advice for its large arrays. It
// covers some memory on either side, where XLA's own ops write.
void ask_for_large_pages([[maybe_unused]] const Array& output) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20, kAround = 32 * kPage;
  const uintptr_t bytes = output.size() * output.element_bytes, at = uintptr_t(output.data);
  const uintptr_t begin = (at - std::min(at, kAround)) / kPage * kPage,
                  end = (at + bytes + kAround) / kPage * kPage;
  if (bytes >= kPage / 4) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// `names` has a word for each input and then each output. One that ends in "?" is absent.
std::vector<Array> named(std::string_view names, ffi::RemainingArgs inputs,
                         ffi::RemainingRets outputs) {
  std::vector<Array> arrays;
  arrays.reserve(16);
  for (size_t begin = 0, end, i = 0; begin < names.size(); begin = end + 1) {
    end = std::min(names.find(' ', begin), names.size());
    const bool absent = names[end - 1] == '?';
    Array& array = arrays.emplace_back(Array{names.substr(begin, end - begin - absent)});
    if (absent) continue;
    const ffi::AnyBuffer buffer = i < inputs.size()
                                      ? *inputs.get<ffi::AnyBuffer>(i)
                                      : **outputs.get<ffi::AnyBuffer>(i - inputs.size());
    array.data = buffer.element_count() ? buffer.untyped_data() : nullptr;
    array.type = type_of(buffer);
    array.shape = buffer.dimensions().begin();
    array.rank = buffer.dimensions().size();
    array.element_bytes = ffi::ByteWidth(buffer.element_type());
    if (i++ >= inputs.size()) ask_for_large_pages(array);
  }
  return arrays;
}

ffi::Error enter(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                 ffi::Dictionary settings) try {
  const Call call(named(*settings.get<std::string_view>("arrays"), inputs, outputs), &settings,
                  {&pool, std::max<Index>(pool.num_threads(), 1)});
  const auto found = kernels().find(call.text("kernel"));
  if (found == kernels().end()) fail("has no kernel", call.text("kernel"));
  found->second(call);
  call.check_all_read();
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(error.what());
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "a jnd kernel is out of memory"};
}

// The bytes of a cache, or a size that most processors have if the system does not say.
Index cache_bytes(int level) {
  int64_t bytes = 0;
#if defined(__APPLE__)
  size_t size = sizeof bytes;
  sysctlbyname(level == 1 ? "hw.l1dcachesize" : "hw.l2cachesize", &bytes, &size, nullptr, 0);
#elif defined(_SC_LEVEL1_DCACHE_SIZE)
  bytes = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#endif
  const Index usual = level == 1 ? 32 << 10 : 512 << 10;
  return bytes > 0 ? std::clamp<Index>(bytes, usual / 2, 4 * usual) : usual;
}

}  // namespace

void fail(std::string_view problem, std::string_view name) {
  throw std::invalid_argument("a native call " + std::string(problem) + " " + std::string(name));
}

bool add_kernel(std::string_view name, void (*kernel)(const Call&)) {
  return kernels().emplace(name, kernel).second;
}

const Array& Call::array(std::string_view name) const {
  for (size_t i = 0; i < arrays_.size(); i++) {
    if (arrays_[i].name != name) continue;
    arrays_read_ |= uint64_t{1} << i;
    return arrays_[i];
  }
  fail("lacks the array", name);
}

template <class T>
T Call::setting(std::string_view name) const {
  const auto value = static_cast<const ffi::Dictionary*>(settings_)->get<T>(name);
  if (!value.has_value()) fail("lacks, or has the wrong type for, the setting", name);
  if (!std::count(settings_read_.begin(), settings_read_.end(), name))
    settings_read_.push_back(name);
  return *value;
}

Index Call::integer(std::string_view name) const { return setting<Index>(name); }
float Call::real(std::string_view name) const { return setting<float>(name); }
std::string_view Call::text(std::string_view name) const { return setting<std::string_view>(name); }
const Index* Call::integers(std::string_view name) const {
  return setting<ffi::Span<const Index>>(name).begin();
}

Index Call::choice(std::string_view name, std::initializer_list<std::string_view> options) const {
  const auto found = std::find(options.begin(), options.end(), text(name));
  if (found == options.end()) fail("has an unknown value for", name);
  return found - options.begin();
}

void Call::check_all_read() const {
  for (size_t i = 0; i < arrays_.size(); i++) {
    if (!(arrays_read_ >> i & 1)) fail("has the unread array", arrays_[i].name);
  }
  // The one that names the arrays has been read by `enter`.
  if (settings_read_.size() + 1 != static_cast<const ffi::Dictionary*>(settings_)->size())
    fail("has a setting that is unread by", text("kernel"));
}

Index cache_floats(int level) {
  static const Index bytes[] = {cache_bytes(1), cache_bytes(2)};
  return bytes[level - 1] / 4;
}

void add_shares(const Threads& threads, Floats to, float* shares, Index count, Index size) {
  threads.run_range(size, count, [&](Index begin, Index end) {
    for (Index share = 1; share < count; share++) {
      sweep(end - begin, [sums = shares + begin, apart = share * size](Index i, auto lanes) {
        lanes.store(sums + i, lanes.load(sums + i) + lanes.load(sums + apart + i));
      });
    }
    (to + begin).keep(shares + begin, end - begin);
  });
}

Scratch::Scratch(Index size) {
  if (depth == slots.size()) slots.emplace_back();
  Slot& slot = slots[depth];
  if (slot.size < size) {
    slot = Slot();
    slot.data.reset(static_cast<float*>(::operator new(4 * size, kAlignment)));
    slot.size = size;
  }
  data_ = slot.data.get();
  depth++;
}

Scratch::~Scratch() {
  if (slots[--depth].size > kMostKept) slots[depth] = Slot();
}

// The jobs are cut into a run for each core, which takes its own first. So from one kernel to the
// next, a core meets the rows or samples that it has just written, in its own caches.
//
// The caller works too, and waits only for jobs that have begun. So it cannot deadlock, even when
// every thread of the pool is itself a caller.
void Threads::run(Index jobs, Job call, const void* job) const {
  if (jobs == 1) return call(job, 0);
  struct Progress {
    std::vector<Counter> begun;
    std::atomic<Index> done{0};
    std::atomic<bool> out_of_memory{false};
  };
  const Index runs = std::min(jobs, count_);
  const std::shared_ptr<Progress> progress(new Progress{std::vector<Counter>(runs)});
  const auto work = [=] {
    for (Index turn = 0, home = core(); turn < runs; turn++) {
      const Range run(jobs, runs, (home + turn) % runs);
      auto& begun = progress->begun[(home + turn) % runs].value;
      for (Index i; begun < run.size && (i = begun++) < run.size; progress->done++) {
        try {
          call(job, run.begin + i);
        } catch (const std::bad_alloc&) {
          progress->out_of_memory = true;
        }
      }
    }
  };
  for (Index i = 1; i < runs; i++) {
    static_cast<ffi::ThreadPool*>(pool_)->Schedule([work] { work(); });
  }
  work();
  while (progress->done < jobs) std::this_thread::yield();
  if (progress->out_of_memory) throw std::bad_alloc();
}

// A thread takes its own part first, and then any that is left. So here too, it waits only for jobs
// that have begun.
void Threads::run_steps(Index steps, Index parts, Job call, const void* job) const {
  std::vector<Counter> begun(parts);
  std::atomic<Index> done{0};
  std::atomic<bool> out_of_memory{false};
  run(parts, [&](Index own) {
    for (Index step; (step = done / parts) < steps;) {
      for (Index i = 0; i < parts; i++) {
        const Index part = (own + i) % parts;
        Index expected = step;
        if (begun[part].value != step ||
            !begun[part].value.compare_exchange_strong(expected, step + 1))
          continue;
        try {
          call(job, step * parts + part);
        } catch (const std::bad_alloc&) {
          out_of_memory = true;
        }
        done++;
      }
      for (int spins = 0; done < (step + 1) * parts; spins++) {
        if (spins > 4096) std::this_thread::yield();
      }
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace jnd

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jnd_kernel, jnd::enter,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
#pragma GCC visibility pop
