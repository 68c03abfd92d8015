// The one file that knows XLA: its thread pool, and the entry point that it calls.
#include "runtime.h"

#include <atomic>
#include <memory>
#include <new>
#include <string_view>
#include <thread>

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

// Scratch blocks nest, so each depth has a slot.
thread_local std::vector<Slot> slots;
thread_local size_t depth = 0;

#define JND_KERNEL(name) {#name, name}
constexpr std::pair<std::string_view, void (*)(const Call&)> kKernels[] = {
    JND_KERNEL(attention),    JND_KERNEL(attention_backward),
    JND_KERNEL(channel_norm), JND_KERNEL(channel_norm_backward),
    JND_KERNEL(conv),         JND_KERNEL(conv_weights),
    JND_KERNEL(max_pool),     JND_KERNEL(max_pool_backward),
    JND_KERNEL(recurrence),   JND_KERNEL(recurrence_backward),
    JND_KERNEL(row_norm),     JND_KERNEL(row_norm_backward),
    JND_KERNEL(few_rows),     JND_KERNEL(resample),
    JND_KERNEL(transposed),   JND_KERNEL(cache_attention),
    JND_KERNEL(cache_write),
};

Array as_array(const ffi::AnyBuffer& buffer) {
  return {buffer.element_count() ? buffer.untyped_data() : nullptr, buffer.dimensions().begin(),
          static_cast<Index>(buffer.dimensions().size()),
          static_cast<Index>(ffi::ByteWidth(buffer.element_type()))};
}

ffi::Error enter(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                 std::string_view name, ffi::Span<const int64_t> ints,
                 ffi::Span<const float> reals) try {
  Call call{{}, {}, ints.begin(), reals.begin(), {&pool, std::max<Index>(pool.num_threads(), 1)}};
  for (size_t i = 0; i < inputs.size(); i++) {
    call.inputs.push_back(as_array(*inputs.get<ffi::AnyBuffer>(i)));
  }
  for (size_t i = 0; i < outputs.size(); i++) {
    call.outputs.push_back(as_array(**outputs.get<ffi::AnyBuffer>(i)));
  }
  for (const auto& [known, kernel] : kKernels) {
    if (known != name) continue;
    kernel(call);
    return ffi::Error::Success();
  }
  return ffi::Error::InvalidArgument("jnd has no native kernel of this name");
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, "a jnd kernel is out of memory"};
}

}  // namespace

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

// The caller works too, and waits only for jobs that have begun. So it cannot deadlock, even when
// every thread of the pool is itself a caller.
void Threads::run(Index jobs, void (*call)(const void*, Index), const void* job) const {
  struct Progress {
    std::atomic<Index> next{0}, done{0};
    std::atomic<bool> out_of_memory{false};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [=] {
    for (Index i; (i = progress->next++) < jobs; progress->done++) {
      try {
        call(job, i);
      } catch (const std::bad_alloc&) {
        progress->out_of_memory = true;
      }
    }
  };
  for (Index i = 1; i < std::min(jobs, count_); i++) {
    static_cast<ffi::ThreadPool*>(pool_)->Schedule([work] { work(); });
  }
  work();
  while (progress->done < jobs) std::this_thread::yield();
  if (progress->out_of_memory) throw std::bad_alloc();
}

}  // namespace jnd

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jnd_kernel, jnd::enter,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("name")
                                  .Attr<ffi::Span<const int64_t>>("ints")
                                  .Attr<ffi::Span<const float>>("reals"));
#pragma GCC visibility pop
