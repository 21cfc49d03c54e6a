// A "cuda" device for a CPU build of torch.
//
// It registers an allocator, a device guard, hooks and a generator under torch's CUDA device type, and runs each
// operator on the CPU over the same memory. So the dispatcher, CUDA's autocast lists, autograd's device threads and
// pinned memory are torch's own. What happens is passed on to Python, where streams.py and dry_run.py judge it.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <unordered_map>

extern "C" {  // Python's own, declared here so that its headers are not needed.
int PyGILState_Ensure();
void PyGILState_Release(int);
void PyErr_Fetch(void**, void**, void**);
void PyErr_Restore(void*, void*, void*);
}

using namespace c10;
using at::Tensor;

namespace {

// ---------------------------------------------------------------------------------------------------------------------
// State, and the notices that go to Python

// In the order of `Notice` in native.py.
enum Notice {
  ALLOCATE,
  FREE,
  READ,
  WRITE,
  RECORD_STREAM,
  RECORD_EVENT,
  WAIT_EVENT,
  HOST_WAITS_FOR_STREAM,
  HOST_WAITS_FOR_EVENT,
  HOST_WAITS_FOR_DEVICE,
  HOST_STAGES_COPY,
  COPY_TO_PINNED,
  COPY_FROM_PINNED,
  FREE_PINNED,
};

using Listener = void (*)(int notice, int64_t key, int64_t size, int64_t stream, const char* name);
constexpr int MOST_DEVICES = 16;

Listener listener = nullptr;
int device_count = 1;
bool is_dry = false;  // Tensors then have shapes and sizes, but no memory and no numbers.
bool puts_cudnn_first = false;  // at the next attention, as a process's first does on Hopper
std::atomic<int64_t> held_bytes{0};
std::atomic<int64_t> peak_bytes{0};
std::atomic<int64_t> limit_bytes{0};
std::atomic<int64_t> next_id{1};  // of a stream or an event
thread_local DeviceIndex current_device = 0;
thread_local int64_t current_streams[MOST_DEVICES] = {};

DeviceIndex index_of(Device device) {
  return device.index() < 0 ? current_device : device.index();
}

void notify_on(int64_t stream, Notice notice, const void* key, int64_t size = 0, const char* name = "") {
  if (!listener || (is_dry && notice != ALLOCATE && notice != FREE)) {
    return;
  }
  int gil = PyGILState_Ensure();
  void *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);  // A tensor may be freed while an exception unwinds.
  listener(notice, reinterpret_cast<int64_t>(key), size, stream, name);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
}

void notify(Notice notice, const void* key, int64_t size = 0, const char* name = "") {
  notify_on(current_streams[current_device], notice, key, size, name);
}

// ---------------------------------------------------------------------------------------------------------------------
// Memory

struct Block {
  DataPtr host_memory;
  size_t size;
};

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  held_bytes -= block->size;
  if (block->size) {
    notify(FREE, block->host_memory.get(), block->size);
  }
  delete block;
}

// Count this memory of the host as the device's.
DataPtr adopt(DataPtr host_memory, size_t size, DeviceIndex device) {
  TORCH_CHECK_WITH(
      OutOfMemoryError,
      held_bytes + int64_t(size) <= limit_bytes,
      "CUDA out of memory. Tried to allocate ", size, " bytes, with ", held_bytes.load(), " of ", limit_bytes.load(),
      " in use.");
  held_bytes += size;
  peak_bytes = std::max(peak_bytes.load(), held_bytes.load());
  void* address = host_memory.get();
  if (size) {
    notify(ALLOCATE, address, size);
  }
  return {address, new Block{std::move(host_memory), size}, free_block, Device(kCUDA, device)};
}

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    if (is_dry) {
      static std::atomic<int64_t> unused_address{1LL << 50};
      void* address = reinterpret_cast<void*>(unused_address.fetch_add(512));
      return adopt(DataPtr(address, Device(kCPU)), size, current_device);
    }
    DataPtr memory = adopt(GetCPUAllocator()->allocate(size), size, current_device);
    if (size) {
      memset(memory.get(), 0xFF, size);  // NaN in every floating-point type, so that a read before a write shows.
    }
    return memory;
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(target, source, size);
  }
} device_allocator;

std::mutex pinned_mutex;
std::map<const void*, size_t> pinned_sizes;

bool is_pinned(const void* address) {
  std::lock_guard lock(pinned_mutex);
  return pinned_sizes.count(address);
}

void free_pinned(void* address) {
  size_t size;
  {
    std::lock_guard lock(pinned_mutex);
    size = pinned_sizes.extract(address).mapped();
  }
  notify(FREE_PINNED, address, size);
  munmap(address, size + 1);
}

struct PinnedAllocator : Allocator {
  DataPtr allocate(size_t size) override {
    // Its pages take no RAM until they are written to, and a dry run copies nothing.
    void* address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    std::lock_guard lock(pinned_mutex);
    pinned_sizes[address] = size;
    return {address, address, free_pinned, Device(kCPU)};
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(target, source, size);
  }
} pinned_allocator;

// ---------------------------------------------------------------------------------------------------------------------
// Devices, streams, events and random numbers. All work is done at once; only its order is noted.

struct Guard : impl::DeviceGuardImplInterface {
  static Stream stream(Device device, int64_t id) {
    return Stream(Stream::UNSAFE, Device(kCUDA, index_of(device)), id);
  }
  DeviceType type() const override {
    return kCUDA;
  }
  DeviceIndex deviceCount() const noexcept override {
    return device_count;
  }
  Device getDevice() const override {
    return Device(kCUDA, current_device);
  }
  void setDevice(Device device) const override {
    current_device = index_of(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    setDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override {
    return stream(device, 0);
  }
  Stream getNewStream(Device device, int) const override {
    return stream(device, next_id++);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return stream(device, next_id++);
  }
  Stream exchangeStream(Stream next) const override {
    Stream before = getStream(next.device());
    current_streams[index_of(next.device())] = next.id();
    return before;
  }
  void record(void** event, const Stream& on, const DeviceIndex, const EventFlag) const override {
    if (!*event) {
      *event = reinterpret_cast<void*>(next_id++);
    }
    notify_on(on.id(), RECORD_EVENT, *event);
  }
  void block(void* event, const Stream& waiting) const override {
    notify_on(waiting.id(), WAIT_EVENT, event);
  }
  bool queryEvent(void*) const override {
    return true;
  }
  bool queryStream(const Stream&) const override {
    return true;
  }
  void synchronizeStream(const Stream& awaited) const override {
    notify_on(awaited.id(), HOST_WAITS_FOR_STREAM, nullptr, 0, "stream");
  }
  void synchronizeEvent(void* event) const override {
    notify(HOST_WAITS_FOR_EVENT, event, 0, "event");
  }
  void synchronizeDevice(const DeviceIndex) const override {
    notify(HOST_WAITS_FOR_DEVICE, nullptr, 0, "device");
  }
};

struct CudaGenerator : GeneratorImpl {
  at::Generator on_cpu = at::detail::createCPUGenerator();

  explicit CudaGenerator(DeviceIndex index)
      : GeneratorImpl(Device(kCUDA, index < 0 ? current_device : index), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override {
    on_cpu.set_current_seed(seed);
  }
  uint64_t current_seed() const override {
    return on_cpu.current_seed();
  }
  uint64_t seed() override {
    return on_cpu.seed();
  }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override {
    return 0;
  }
  void set_state(const TensorImpl& state) override {
    on_cpu.unsafeGetGeneratorImpl()->set_state(state);
  }
  intrusive_ptr<TensorImpl> get_state() const override {
    return on_cpu.unsafeGetGeneratorImpl()->get_state();
  }
  void graphsafe_set_state(const intrusive_ptr<GeneratorImpl>&) override {}
  intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return clone();
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new CudaGenerator(device_.index());
    copy->on_cpu = on_cpu.clone();
    return copy;
  }
};

// ---------------------------------------------------------------------------------------------------------------------
// Tensors of the device and of the CPU over the same memory

Tensor laid_out_like(const Tensor& like, Storage storage, DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

// A pointer to a storage's memory, which keeps that storage alive.
DataPtr borrowed(const Storage& storage) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return DataPtr(storage.data_ptr().get(), new Storage(storage), release, Device(kCPU));
}

// What an operator is given in the place of a tensor of the device.
Tensor stand_in_for(const Tensor& tensor, const std::string& operator_name) {
  const Storage& storage = tensor.storage();
  TORCH_CHECK(
      !tensor.numel() || storage.nbytes(),
      "CUDA error: an illegal memory access was encountered (", operator_name, " on a storage that was emptied)");
  if (is_dry) {
    return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  }
  Storage same_memory({}, storage.nbytes(), borrowed(storage), GetCPUAllocator(), true);
  return laid_out_like(tensor, same_memory, DispatchKey::CPU);
}

// An operator's result, as a tensor of the device.
Tensor on_device(const Tensor& result, DeviceIndex device) {
  size_t size = result.storage().nbytes();
  DataPtr memory = is_dry ? device_allocator.allocate(size) : adopt(borrowed(result.storage()), size, device);
  return laid_out_like(result, Storage({}, size, std::move(memory), &device_allocator, true), DispatchKey::CUDA);
}

// An operator may have resized its `out` argument.
void follow_resize(const Tensor& tensor, const Tensor& stand_in) {
  size_t size = stand_in.storage().nbytes();
  bool was_reshaped = stand_in.sizes() != tensor.sizes();
  bool has_grown = is_dry ? was_reshaped && size > tensor.storage().nbytes()
                          : stand_in.storage().data() != tensor.storage().data();
  if (has_grown) {
    DataPtr memory = device_allocator.allocate(size);
    if (!is_dry) {
      memcpy(memory.get(), stand_in.storage().data(), size);
    }
    tensor.storage().set_data_ptr_noswap(std::move(memory));
    tensor.storage().set_nbytes(size);
  }
  if (was_reshaped || (!is_dry && stand_in.strides() != tensor.strides())) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(stand_in.sizes(), stand_in.strides());
  }
}

// ---------------------------------------------------------------------------------------------------------------------
// Operators

bool is_among(const std::string& name, std::initializer_list<const char*> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

template <class Change>
IValue with_tensors_changed(const IValue& value, Change&& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  }
  if (!value.isList()) {
    return value;
  }
  impl::GenericList changed(value.toList().elementType());
  for (const IValue& each : value.toListRef()) {
    changed.push_back(with_tensors_changed(each, change));
  }
  return changed;
}

// All that the shape of an operator's result can depend on.
void describe(const IValue& value, std::ostream& out) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    out << tensor.device() << tensor.scalar_type() << tensor.sizes() << tensor.strides();
  } else if (value.isList()) {
    for (const IValue& each : value.toListRef()) {
      describe(each, out);
    }
  } else if (!value.isTensor()) {
    out << value;
  }
  out << ';';
}

// One call of an operator: its arguments are swapped for stand-ins, and its results are swapped back.
class Call {
 public:
  Call(const OperatorHandle& op, torch::jit::Stack& stack) : op_(op), name_(op.schema().name()), stack_(stack) {}

  void run() {
    const auto& arguments = op_.schema().arguments();
    size_t first = stack_.size() - arguments.size();
    for (size_t place = 0; place < arguments.size(); place++) {
      const AliasInfo* alias = arguments[place].alias_info();
      // The collectives do not mark what they write to. It comes first.
      bool writes = alias ? alias->isWrite() : place == 0 && name_.starts_with("c10d::");
      swap_argument(stack_[first + place], arguments[place].name(), writes);
    }
    TORCH_CHECK(
        name_ == "aten::copy_" || devices_.size() < 2,
        "Expected all tensors to be on the same device, but ", name_, " has two GPUs");
    try {
      impl::ExcludeDispatchKeyGuard done(autocast_dispatch_keyset | autograd_dispatch_keyset_with_ADInplaceOrView);
      if (is_dry && name_.starts_with("aten::")) {
        call_once_for_each_layout(first);
      } else {
        op_.callBoxed(&stack_);
      }
    } catch (const Error& error) {  // The host's memory stands for the device's.
      TORCH_CHECK_WITH(OutOfMemoryError, !strstr(error.what(), "DefaultCPUAllocator"), "CUDA out of memory.");
      throw;
    }
    if (host_waits_) {
      notify(HOST_WAITS_FOR_STREAM, nullptr, 0, name_.c_str());
    }
    for (auto& [tensor, stand_in] : swapped_) {
      follow_resize(tensor, stand_in);
    }
    for (size_t place = stack_.size() - op_.schema().returns().size(); place < stack_.size(); place++) {
      stack_[place] = with_tensors_changed(stack_[place], [&](const Tensor& each) { return swap_result(each); });
    }
  }

 private:
  // The kernels that find a result's shape are slow, and each block of a model asks them the same.
  void call_once_for_each_layout(size_t first) {
    struct Outcome {
      std::vector<Tensor> stand_ins;
      std::vector<IValue> results;
    };
    thread_local auto* outcomes = new std::unordered_map<std::string, Outcome>;
    std::ostringstream layout;
    layout << op_.operator_name();
    for (size_t place = first; place < stack_.size(); place++) {
      describe(stack_[place], layout);
    }
    auto found = outcomes->find(layout.str());
    if (found == outcomes->end()) {
      op_.callBoxed(&stack_);
      Outcome& outcome = (*outcomes)[layout.str()];
      outcome.results.assign(stack_.begin() + first, stack_.end());
      for (auto& [tensor, stand_in] : swapped_) {
        outcome.stand_ins.push_back(stand_in);
      }
      return;
    }
    stack_.resize(first);
    stack_.insert(stack_.end(), found->second.results.begin(), found->second.results.end());
    for (size_t place = 0; place < swapped_.size(); place++) {
      swapped_[place].second = found->second.stand_ins[place];
    }
  }

  void swap_argument(IValue& value, const std::string& argument, bool writes) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      devices_.insert(index_of(value.toDevice()));
      value = Device(is_dry ? kMeta : kCPU);
    }
    if (value.isGenerator()) {
      TORCH_CHECK(value.toGenerator().device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = value.toGenerator().get<CudaGenerator>()->on_cpu;
    }
    bool is_index = value.isList() && is_among(name_, {"aten::index", "aten::_index_put_impl_"});
    value = with_tensors_changed(value, [&](const Tensor& tensor) {
      // An index from the host is copied first, and the size of what a mask selects is read back.
      host_waits_ |= is_index && (!tensor.is_cuda() || tensor.scalar_type() == kBool);
      if (!tensor.is_cuda()) {
        bool is_number = tensor.dim() == 0 && !writes;
        TORCH_CHECK(
            name_ == "aten::copy_" || is_index || is_number,
            "Expected all tensors to be on the same device, but ", name_, " has ", argument, " on the cpu");
        return swapped_.emplace_back(tensor, tensor).second;
      }
      devices_.insert(tensor.get_device());
      if (tensor.numel()) {
        notify(writes ? WRITE : READ, tensor.storage().data(), 0, name_.c_str());
      }
      return swapped_.emplace_back(tensor, stand_in_for(tensor, name_)).second;
    });
  }

  Tensor swap_result(const Tensor& result) {
    for (auto& [tensor, stand_in] : swapped_) {
      if (result.is_same(stand_in)) {
        return tensor;
      }
    }
    Tensor fresh = on_device(result, devices_.empty() ? current_device : *devices_.begin());
    if (!name_.starts_with("aten::empty")) {
      notify(WRITE, fresh.storage().data(), 0, name_.c_str());
    } else if (!is_dry && fresh.numel()) {
      memset(fresh.storage().mutable_data(), 0xFF, fresh.storage().nbytes());
    }
    return fresh;
  }

  const OperatorHandle& op_;
  const std::string& name_;
  torch::jit::Stack& stack_;
  std::vector<std::pair<Tensor, Tensor>> swapped_;
  std::set<DeviceIndex> devices_;
  bool host_waits_ = is_among(
      name_, {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal", "aten::_unique2"});
};

// Between the host and the device, only a non-blocking copy of pinned memory lets the host go on.
void run_copy(const OperatorHandle& op, torch::jit::Stack* stack) {
  size_t first = stack->size() - 3;
  Tensor target = (*stack)[first].toTensor();
  Tensor source = (*stack)[first + 1].toTensor();
  bool non_blocking = (*stack)[first + 2].toBool();
  if (is_dry) {
    stack->resize(first + 1);
    return;
  }
  if (target.is_cpu() == source.is_cpu()) {
    return Call(op, *stack).run();
  }
  const Tensor& on_host = target.is_cpu() ? target : source;
  bool is_queued = non_blocking && is_pinned(on_host.storage().data()) && on_host.is_non_overlapping_and_dense();
  if (is_queued && source.is_cpu()) {
    notify(COPY_FROM_PINNED, source.data_ptr(), source.nbytes());
  }
  Call(op, *stack).run();
  if (is_queued && target.is_cpu()) {
    notify(COPY_TO_PINNED, target.data_ptr(), target.nbytes());
  } else if (!is_queued && non_blocking && source.is_cpu()) {
    notify(HOST_STAGES_COPY, nullptr, 0, "copy from unpinned memory");
  } else if (!is_queued) {
    const char* what = target.is_cpu() ? "copy to the host" : "copy to the device";
    notify(HOST_WAITS_FOR_STREAM, on_host.storage().data(), 0, what);
  }
}

void run_operator(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  bool is_view = !arguments.empty() && arguments[0].alias_info() && !arguments[0].alias_info()->isWrite();
  if (is_view || op.schema().name() == "aten::set_") {  // These touch no data.
    return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  Call(op, *stack).run();
}

// The first attention back end, in torch's order of priority, that is switched on and takes these inputs.
int64_t choose_attention(
    const Tensor& query, const Tensor&, const Tensor&, const std::optional<Tensor>& mask, double, bool,
    std::optional<double>, bool) {
  using Backend = at::SDPBackend;
  auto& context = at::globalContext();
  if (std::exchange(puts_cudnn_first, false)) {
    context.setSDPPriorityOrder({int64_t(Backend::cudnn_attention), int64_t(Backend::flash_attention),
                                 int64_t(Backend::efficient_attention), int64_t(Backend::math),
                                 int64_t(Backend::overrideable)});
  }
  int64_t head_dim = query.sym_size(-1).guard_int(__FILE__, __LINE__);
  bool can_fuse = !mask && head_dim % 8 == 0;
  bool is_half = query.scalar_type() != kFloat && head_dim <= 256;
  for (Backend backend : context.sDPPriorityOrder()) {
    if ((backend == Backend::flash_attention && context.userEnabledFlashSDP() && can_fuse && is_half) ||
        (backend == Backend::cudnn_attention && context.userEnabledCuDNNSDP() && can_fuse && is_half) ||
        (backend == Backend::efficient_attention && context.userEnabledMemEfficientSDP() && can_fuse) ||
        (backend == Backend::math && context.userEnabledMathSDP())) {
      return static_cast<int64_t>(backend);
    }
  }
  TORCH_CHECK(false, "No available kernel. Aborting execution.");
}

// Give every operator of a namespace that has a CPU kernel one for CUDA.
void register_operators(const std::string& space) {
  auto* library = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  for (const OperatorName& each : Dispatcher::singleton().getAllOpNames()) {
    if (!each.name.starts_with(space + "::") || each.name == "aten::is_pinned") {
      continue;
    }
    std::string name = each.name + (each.overload_name.empty() ? "" : "." + each.overload_name);
    bool has_cpu_kernel = Dispatcher::singleton().findOp(each)->hasKernelForDispatchKey(DispatchKey::CPU);
    if (name == "aten::copy_") {
      library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_copy>());
    } else if (has_cpu_kernel || is_among(name, {"aten::convolution", "aten::convolution_backward"})) {
      library->impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_operator>());
    }
  }
}

}  // namespace

// ---------------------------------------------------------------------------------------------------------------------
// What torch finds when it looks for CUDA

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override {
    return true;
  }
  bool isBuilt() const override {
    return true;
  }
  bool isAvailable() const override {
    return true;
  }
  bool hasPrimaryContext(DeviceIndex) const override {
    return true;
  }
  DeviceIndex deviceCount() const override {
    return device_count;
  }
  DeviceIndex getCurrentDevice() const override {
    return ::current_device;
  }
  bool isPinnedPtr(const void* address) const override {
    return ::is_pinned(address);
  }
  Allocator* getPinnedMemoryAllocator() const override {
    return &pinned_allocator;
  }
  Allocator* getCUDADeviceAllocator() const override {
    return &device_allocator;
  }
  Generator getNewGenerator(DeviceIndex index) const override {
    return make_generator<CudaGenerator>(index);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// ---------------------------------------------------------------------------------------------------------------------
// What native.py calls

extern "C" {

void install(int devices) {
  device_count = devices;
  SetAllocator(kCUDA, &device_allocator);
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
  register_operators("aten");
  register_operators("c10d");
  auto* aten = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  aten->impl("record_stream", [](Tensor& tensor, Stream stream) {
    notify_on(stream.id(), RECORD_STREAM, tensor.storage().data());
  });
}

void add_operators(const char* space) {
  register_operators(space);
}

void set_listener(Listener next) {
  listener = next;
}

void put_cudnn_first_at_next_attention() {
  puts_cudnn_first = true;
}

void set_dry(bool dry) {
  is_dry = dry;
}

void set_limit(int64_t size) {
  limit_bytes = size;
}

int64_t held() {
  return held_bytes;
}

int64_t peak() {
  return peak_bytes;
}

void reset_peak() {
  peak_bytes = held_bytes.load();
}

// Returns whether there was room. An exception cannot pass through ctypes.
bool resize(StorageImpl* storage, int64_t size) {
  if (held_bytes + size > limit_bytes) {
    return false;
  }
  DeviceIndex before = std::exchange(current_device, storage->device().index());
  DataPtr memory = device_allocator.allocate(size);
  current_device = before;
  if (size && storage->nbytes() && !is_dry) {
    memcpy(memory.get(), storage->data(), std::min<size_t>(size, storage->nbytes()));
  }
  storage->set_data_ptr_noswap(std::move(memory));
  storage->set_nbytes(size);
  return true;
}

}  // extern "C"
