// The npu device's common call: relabel the tensors as the host's, call the CPU's kernel, and relabel its results.
//
// It decides nothing. Python describes each operator the first time that it has run one (`allow`), and gets every call
// that does not fit the description, through the dispatch key PrivateUse3. `__init__.py` declares the exported functions.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <torch/library.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>

#include "stamps.h"

namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using c10::StorageImpl;
using Host = c10::intrusive_ptr<StorageImpl>;

constexpr auto NPU = c10::DeviceType::PrivateUse1;
constexpr DispatchKeySet ON_HOST(DispatchKey::CPU), IN_PYTHON(DispatchKey::PrivateUse3);

std::mutex lock;  // of the ledger, the blocks and the table. No storage is freed under it: that may wait for the GIL.

// Memory. `ledger.py` owns the ledger, and says what its numbers mean.

struct Tally { int64_t allocated, freed, peak; };
struct Account { Tally pools[3][3]; int64_t limit; };  // [all, small, large][count, rounded bytes, requested bytes]
struct Ledger { int64_t padding, granule, small; Account devices[64]; } *ledger;

int64_t rounded(int64_t bytes) {
  return bytes ? (bytes + ledger->padding + ledger->granule - 1) / ledger->granule * ledger->granule : 0;
}

// What an npu storage owns: the host storage whose bytes it points at.
struct Block {
  Host host;
  int device;
  int64_t requested = 0, size = 0;
  Block *previous = this, *next = this;
  Stamp stamps[2] = {};  // the last read, and the last write
  std::atomic<bool> watched;  // whether it has an access that the default stream does not come after

  void enter(int64_t Tally::*side) const {
    const int64_t amounts[] = {1, size, requested};
    for (int pool : {0, size <= ledger->small ? 1 : 2})
      for (int kind = 0; kind < 3 && size; kind++) {
        Tally& tally = ledger->devices[device].pools[pool][kind];
        tally.*side += amounts[kind];
        tally.peak = std::max(tally.peak, tally.allocated - tally.freed);
      }
  }
}& blocks = *new Block();  // a ring, which outlives the last tensor

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  std::lock_guard guard(lock);
  block->enter(&Tally::freed);
  block->previous->next = block->next, block->next->previous = block->previous;
}

Block* block_of(const StorageImpl* storage) { return storage->data_ptr().cast_context<Block>(release); }

// Point an npu storage at a host storage, or again at one that has moved.
void attach(StorageImpl* storage, Host host) {
  Block* block = block_of(storage);
  if (block) (void)storage->_mutable_data_ptr_no_checks().release_context();
  else block = new Block{{}, storage->device().index()};
  const auto bytes = static_cast<int64_t>(host->nbytes());
  storage->set_data_ptr_noswap({host->mutable_data(), block, release, storage->device()});
  storage->set_nbytes(bytes);
  std::lock_guard guard(lock);
  if (!block->host) block->next = blocks.next, block->previous = &blocks, blocks.next = block->next->previous = block;
  block->host.swap(host);
  if (bytes == block->requested) return;
  block->enter(&Tally::freed);
  block->requested = bytes, block->size = rounded(bytes);
  block->enter(&Tally::allocated);
}

// Calls.

enum : uint64_t { WRITTEN = 1, MAY_BE_ON_HOST = 2, SIZES = 4, UNSTAMPED = 8, OF_FIRST_DTYPE = 16 };
struct Argument {
  uint64_t flags, values, max_rank;  // `values` has a bit for each dtype, or each int, that may come

  bool allows(uint64_t bit) const { return !~values || (bit < 64 && values >> bit & 1); }

  bool admits(const IValue& value) const {
    if (value.isBool() || value.isInt()) return allows(value.isBool() ? value.toBool() : value.toInt());
    if (value.isTensorList() || value.isOptionalTensorList())
      return std::ranges::all_of(value.toListRef(), [&](const IValue& item) { return admits(item); });
    if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_privateuseone()) return true;
    const Tensor& tensor = value.toTensor();
    return allows(static_cast<int>(tensor.scalar_type())) && static_cast<uint64_t>(tensor.dim()) <= max_rank;
  }
};

struct Operator { std::vector<Argument> arguments; bool keeps_requires_grad, counts_writes, fills_results, waits; int number; };

auto& table = *new std::unordered_map<c10::OperatorHandle, std::shared_ptr<const Operator>>();
std::atomic<int> diverted, first_thread_device;
thread_local int thread_device = -1, depth = 0;  // the second counts the kernels that this thread is inside
int device_count;
int64_t large;

struct Inside {
  Inside() { depth++; }
  ~Inside() { depth--; }
};

Tensor over(const c10::Storage& storage, DispatchKey key, const Tensor& like) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  if (like.is_conj()) tensor._set_conj(true);
  if (like.is_neg()) tensor._set_neg(true);
  return tensor;
}

bool lies_within_its_storage(const Tensor& tensor) {
  int64_t end = tensor.storage_offset() + 1;
  for (int64_t dim = 0; dim < tensor.dim(); dim++) end += (tensor.size(dim) - 1) * tensor.stride(dim);
  return !tensor.numel() || end * tensor.itemsize() <= tensor.storage().nbytes();
}

// One call's tensors, on the way to the host and back. Its methods return false for a call that Python must make.
struct Call {
  struct Pair { Tensor original, view; bool written, stamped = false; };
  const Operator& op;
  c10::SmallVector<Pair, 4> pairs;
  const int64_t* const now = ticks;
  int device = -1;
  bool writes = false, too_large = false;

  bool is_on(int index) { return index == (device = device < 0 ? index : device) && index < device_count; }

  bool to_host(const Argument& argument, IValue& value) {
    if (value.isDevice()) {
      const c10::Device target = std::exchange(value, c10::Device(c10::kCPU)).toDevice();
      const int current = thread_device < 0 ? first_thread_device.load() : thread_device;
      return target.type() == NPU && is_on(target.has_index() ? target.index() : current);
    }
    if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList views(value.toList().elementType());
      for (IValue item : value.toListRef()) {
        if (!to_host(argument, item)) return false;
        views.push_back(std::move(item));
      }
      value = std::move(views);
    } else if (argument.flags & SIZES && value.isIntList()) {
      double count = 1;
      for (const IValue& size : value.toListRef()) count *= size.toInt();
      return count < large;
    } else if (value.isTensor() && value.toTensor().defined()) {
      const Tensor tensor = value.toTensor();
      const bool written = argument.flags & WRITTEN;
      Tensor view = tensor;
      if (tensor.is_privateuseone()) {
        const Block* block = tensor.has_storage() ? block_of(tensor.storage().unsafeGetStorageImpl()) : nullptr;
        if (!block || !is_on(block->device) || !lies_within_its_storage(tensor) || (written && !tensor.numel())) return false;
        if (now && block->watched) return false;
        view = over(c10::Storage(block->host), DispatchKey::CPU, tensor);
        if (op.keeps_requires_grad && tensor.requires_grad()) view.set_requires_grad(true);
      } else if (!tensor.is_cpu() || written || (argument.flags & MAY_BE_ON_HOST ? !!now : tensor.dim())) {
        return false;
      }
      writes |= written;
      pairs.push_back({tensor, view, written, tensor.is_privateuseone() && !(argument.flags & UNSTAMPED)});
      value = std::move(view);
    }
    return true;
  }

  // Give each npu tensor the layout that the kernel left its view with. The memory may have moved, or have
  // failed to grow.
  void follow() {
    for (const auto& [tensor, view, written, stamped] : pairs) {
      if (!written) continue;
      StorageImpl *storage = tensor.storage().unsafeGetStorageImpl(), *host = view.storage().unsafeGetStorageImpl();
      if (storage->data() != host->data() || storage->nbytes() != host->nbytes()) attach(storage, Host::reclaim_copy(host));
      if ((tensor.sizes() != view.sizes() || tensor.strides() != view.strides()) && lies_within_its_storage(view))
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(view.sizes(), view.strides(), view.storage_offset());
      if (op.counts_writes && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
    }
  }

  void to_device(IValue& value) {
    if (value.isTensorList()) {
      c10::impl::GenericList results(c10::TensorType::get());
      for (IValue item : value.toListRef()) to_device(item), results.push_back(std::move(item));
      value = std::move(results);
    } else if (value.isTensor() && value.toTensor().defined()) {
      const Tensor& result = value.toTensor();
      const bool is_shared = result.use_count() > 1 || result.storage().use_count() > 1;
      c10::Storage storage;
      for (size_t place = 0; is_shared && place < pairs.size(); place++) {
        const Pair& pair = pairs[place];
        if (pair.view.is_same(result)) return void(value = pair.original);
        if (pair.original.is_privateuseone() && pair.view.storage().is_alias_of(result.storage()))
          storage = pair.original.storage();
      }
      const bool is_new = !storage;
      if (is_new) {
        const Account& account = ledger->devices[device];
        too_large |= account.pools[0][1].allocated - account.pools[0][1].freed + rounded(result.storage().nbytes()) > account.limit;
        if (too_large && !writes) return;
        storage = c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, c10::Device(NPU, device)));
        attach(storage.unsafeGetStorageImpl(), Host::reclaim_copy(result.storage().unsafeGetStorageImpl()));
      }
      Tensor tensor = over(storage, DispatchKey::PrivateUse1, result);
      if (is_new && (is_shared || now)) pairs.push_back({tensor, result, true, true});
      value = std::move(tensor);
    }
  }

  void stamp() {
    const Place place = here();
    std::lock_guard guard(lock);
    for (const auto& [tensor, view, written, stamped] : pairs)
      if (Block* block = stamped ? block_of(tensor.storage().unsafeGetStorageImpl()) : nullptr)
        block->stamps[written] = stamp_of(tensor, now[device], op.number, place);
  }

  // A call that fails before it has written anything is made again by Python, which words the error or cures it.
  bool run(const c10::OperatorHandle& handle, c10::ArrayRef<IValue> arguments, torch::jit::Stack& stack) {
    if (now && (op.waits || off_default_stream)) return false;
    stack.assign(arguments.begin(), arguments.end());
    for (size_t place = 0; place < stack.size(); place++)
      if (!to_host(op.arguments[place], stack[place])) return false;
    if (device < 0) return false;
    try {
      c10::impl::ExcludeDispatchKeyGuard plain(DispatchKey::AutocastCPU);
      Inside inside;
      handle.redispatchBoxed(ON_HOST, &stack);
    } catch (const c10::Error& error) {
      follow();
      if (writes && !dynamic_cast<const c10::NotImplementedError*>(&error)) throw;
      return false;
    } catch (...) {
      follow();
      throw;
    }
    follow();
    for (IValue& result : stack) to_device(result);
    if (now && !stamps_paused && op.fills_results) stamp();
    return writes || !too_large;
  }
};

// The operator's description, if it has one and this call fits it.
std::shared_ptr<const Operator> fitting(const c10::OperatorHandle& handle, const torch::jit::Stack& stack) {
  std::shared_ptr<const Operator> op;
  {
    std::lock_guard guard(lock);
    if (const auto found = table.find(handle); found != table.end()) op = found->second;
  }
  if (!op || op->arguments.size() != handle.schema().arguments().size()) return nullptr;
  const auto arguments = torch::jit::last(stack, op->arguments.size());
  const auto dtype_at = [&](size_t place) { return arguments[place].toTensor().scalar_type(); };
  for (size_t place = 0; place < arguments.size(); place++) {
    const Argument& argument = op->arguments[place];
    if (!argument.admits(arguments[place])) return nullptr;
    if (argument.flags & OF_FIRST_DTYPE && dtype_at(place) != dtype_at(0)) return nullptr;
  }
  return op;
}

void relabelled(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const auto op = diverted ? nullptr : fitting(handle, *stack);
  torch::jit::Stack results;
  if (!op || !Call{*op}.run(handle, torch::jit::last(*stack, op->arguments.size()), results)) {
    results.clear();
    return handle.redispatchBoxed(IN_PYTHON, stack);
  }
  torch::jit::drop(*stack, op->arguments.size());
  stack->insert(stack->end(), std::make_move_iterator(results.begin()), std::make_move_iterator(results.end()));
}

// For an operator that PyTorch takes apart before a device sees it, and that has limits of its own on the chip.
void decomposed(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  if (!depth && (diverted || !fitting(handle, *stack))) return handle.redispatchBoxed(IN_PYTHON, stack);
  Inside inside;
  handle.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

void without_data(const c10::OperatorHandle& handle, torch::jit::Stack* stack) { handle.redispatchBoxed(ON_HOST, stack); }

// What PyTorch asks of any device. They answer as its classes for a device in Python do, without taking the GIL.

struct Guard final : c10::impl::NoOpDeviceGuardImpl<NPU> {
  c10::Device getDevice() const override { return {NPU, 0}; }
  c10::Device exchangeDevice(c10::Device) const override { return getDevice(); }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(getDevice()); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

void free_pinned(void* data) { c10::GetDefaultCPUAllocator()->raw_deallocate(data); }

struct Pinning final : c10::Allocator {  // nothing needs pinning, so it is known by its deleter alone
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    return {data, data, free_pinned, c10::Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new Pinning();
    return allocator;
  }
};

}  // namespace

extern "C" {

void install_device(Ledger* shared, int count, int64_t large_count) {
  ledger = shared, device_count = count, large = large_count;
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  c10::impl::DeviceGuardImplRegistrar(NPU, new Guard());
  (new torch::Library(torch::Library::IMPL, "_", DispatchKey::PrivateUse1, __FILE__, __LINE__))
      ->fallback(torch::CppFunction::makeFromBoxedFunction<&relabelled>());
}

void bind_kernel(const char* name, bool touches_data) {
  static auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  if (touches_data) aten->impl(name, torch::CppFunction::makeFromBoxedFunction<&relabelled>());
  else aten->impl(name, torch::CppFunction::makeFromBoxedFunction<&without_data>());
}

void bind_composite(const char* name) {
  static auto* aten = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  for (const auto key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1})
    aten->impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&decomposed>()));
}

void allow(const char* name, const char* overload, const Argument* arguments, bool keeps_requires_grad, bool counts_writes,
           bool fills_results, bool waits, int number) {
  const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  Operator op{{arguments, arguments + handle.schema().arguments().size()}, keeps_requires_grad, counts_writes,
              fills_results, waits, number};
  std::lock_guard guard(lock);
  table.insert_or_assign(handle, std::make_shared<const Operator>(std::move(op)));
}

void divert(int change) { diverted += change; }

void watch(const StorageImpl* storage, bool on) {
  if (Block* block = block_of(storage)) block->watched = on;
}

void take_stamps(const StorageImpl* storage, Stamp* taken) {
  std::lock_guard guard(lock);
  if (Block* block = block_of(storage)) std::swap_ranges(taken, taken + 2, block->stamps);
}

bool is_inside() { return depth; }

void select_device(int index, bool for_all) {
  thread_device = index;
  if (for_all) first_thread_device = index;
}

void attach_storage(StorageImpl* storage, StorageImpl* host) { attach(storage, Host::reclaim_copy(host)); }

StorageImpl* host_of(const StorageImpl* storage) {
  const Block* block = block_of(storage);
  return block ? block->host.get() : nullptr;
}

// A weak reference, which the caller frees.
StorageImpl* host_holding(const char* address) {
  std::lock_guard guard(lock);
  for (const Block* block = blocks.next; block != &blocks; block = block->next) {
    const auto* start = static_cast<const char*>(block->host->data());
    if (start <= address && address < start + block->requested) return c10::weak_intrusive_ptr(block->host).release();
  }
  return nullptr;
}

bool is_pinned(const StorageImpl* storage) { return storage->data_ptr().get_deleter() == free_pinned; }

}
