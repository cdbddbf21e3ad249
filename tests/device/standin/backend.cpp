// A PrivateUse1 device whose memory is the host's. Each operator runs the CPU's kernel on the same bytes.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

namespace {
using at::Device, at::Storage, at::Tensor, c10::DeviceIndex, c10::IValue, c10::Stream;

constexpr auto KIND = c10::DeviceType::PrivateUse1;
constexpr DeviceIndex COUNT = 2;
thread_local DeviceIndex current = 0;
std::atomic<int64_t> waits = 0;  // how often the host would have waited for a GPU
bool has_float64 = true;

Device indexed(DeviceIndex index) {
  TORCH_CHECK(index < COUNT, "invalid device ordinal");
  return Device(KIND, index < 0 ? current : index);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return KIND; }
  DeviceIndex deviceCount() const noexcept override { return COUNT; }
  Device getDevice() const override { return indexed(-1); }
  void setDevice(Device device) const override { current = indexed(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.index(); }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  // All work is done by the time that its call returns, so streams and events have nothing to do.
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, indexed(device.index())); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const Stream&) const override { ++waits; }
  void synchronizeDevice(DeviceIndex) const override { ++waits; }
  void recordDataPtrOnStream(const c10::DataPtr&, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto memory = c10::GetCPUAllocator()->allocate(bytes);
    memory.unsafe_set_device(indexed(-1));
    return memory;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(KIND, &allocator);

// As on CUDA, its state is no state of the CPU's generator: here it has one byte more.
struct Generator final : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();
  explicit Generator(DeviceIndex index)
      : GeneratorImpl(indexed(index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto own = host.get_state(), state = own.new_zeros({own.numel() + 1});
    state.slice(0, 1).copy_(own);
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& given) override {
    at::detail::check_rng_state(given);
    auto state = host.get_state();
    TORCH_CHECK(given.numel() == state.numel() + 1, "RNG state is wrong size");
    std::memcpy(state.data_ptr(), given.data_dtype_initialized<uint8_t>() + 1, state.numel());
    host.set_state(state);
  }
  Generator* clone_impl() const override {
    auto copy = new Generator(device().index());
    copy->host = host.clone();
    return copy;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  at::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    static const at::Generator defaults[COUNT] = {getNewGenerator(0), getNewGenerator(1)};
    return defaults[indexed(index).index()];
  }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    auto memory = allocator.allocate(bytes);
    memory.unsafe_set_device(storage.device());
    std::memcpy(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
} hooks;

// The bytes of `storage`, which they keep alive, said to be on `device`.
c10::DataPtr borrowed(const Storage& storage, Device device) {
  auto release = [](void* held) { delete static_cast<Storage*>(held); };
  return {storage.mutable_data(), new Storage(storage), release, device};
}

Storage relabelled(const Storage& storage, Device device) {
  auto* source = device.is_cpu() ? c10::GetCPUAllocator() : &allocator;
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), borrowed(storage, device), source, true);
}

Tensor laid_out_like(const Tensor& model, Storage storage) {
  auto key = storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), key, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

Tensor on_host(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : laid_out_like(tensor, relabelled(tensor.storage(), at::kCPU));
}

// One operator's way to the CPU and back.
struct Call {
  std::optional<Device> device;
  bool has_host_tensor = false;
  std::vector<std::pair<Storage, Storage>> storages;  // each the device's, and then the host's
  std::vector<std::pair<Tensor, Tensor>> written;

  void meet(Device other) {
    TORCH_CHECK(device.value_or(other) == other,
                "Expected all tensors to be on the same device, but found ", *device, " and ", other);
    device = other;
  }

  Storage there(const Storage& storage) {
    meet(storage.device());
    for (auto& [own, host] : storages)
      if (own.is_alias_of(storage)) return host;
    return storages.emplace_back(storage, relabelled(storage, at::kCPU)).second;
  }

  IValue there(const IValue& value, bool is_written, bool is_index = false) {
    if (value.isStorage()) return there(value.toStorage());
    if (value.isDevice()) return meet(indexed(value.toDevice().index())), Device(at::kCPU);
    if (value.isTensorList() || value.isOptionalTensorList()) {
      c10::impl::GenericList list(value.toList().elementType());
      for (auto& item : value.toListRef()) list.push_back(there(item, is_written, !value.isTensorList()));
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    auto& tensor = value.toTensor();
    if (tensor.is_cpu()) {  // CUDA takes a lone number and indices from the host, and copies the indices
      has_host_tensor |= !is_index && (is_written || tensor.dim() > 0);
      waits += is_index && tensor.dim() > 0;
      return value;
    }
    waits += is_index && tensor.scalar_type() == at::kBool;
    auto host = laid_out_like(tensor, there(tensor.storage()));
    if (is_written) written.emplace_back(tensor, host);
    return host;
  }

  Storage back(const Storage& storage) {
    for (auto& [own, host] : storages) {
      if (!host.is_alias_of(storage)) continue;
      if (own.data() != host.data()) {  // resized
        own.set_data_ptr_noswap(borrowed(host, own.device()));
        own.set_nbytes(host.nbytes());
      }
      return own;
    }
    return storages.emplace_back(relabelled(storage, *device), storage).first;
  }

  IValue back(const IValue& value) {
    if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (auto& item : value.toListRef()) list.push_back(back(item).toTensor());
      return list;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    auto& tensor = value.toTensor();
    for (auto& [own, host] : written)
      if (host.is_same(tensor)) return own;
    TORCH_CHECK_TYPE(has_float64 || tensor.scalar_type() != at::kDouble, "This device has no float64.");
    return laid_out_like(tensor, back(tensor.storage()));
  }
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  auto& arguments = schema.arguments();
  auto first = stack->size() - arguments.size();
  Call call;
  for (size_t i = 0; i < arguments.size(); ++i) {
    auto* alias = arguments[i].alias_info();
    (*stack)[first + i] = call.there((*stack)[first + i], alias && alias->isWrite());
  }
  call.device = call.device.value_or(indexed(-1));
  if (call.has_host_tensor) call.meet(at::kCPU);
  if (auto at = schema.argumentIndexWithName("generator")) {
    auto& given = (*stack)[first + *at];
    auto generator = given.isNone() ? hooks.getDefaultGenerator(call.device->index()) : given.toGenerator();
    TORCH_CHECK(generator.device().type() == KIND, "Expected a generator on ", *call.device);
    given = generator.get<Generator>()->host;
  }
  bool sized_by_data = op.hasTag(at::Tag::dynamic_output_shape) && schema.name() != "aten::index";
  waits += sized_by_data || op.hasTag(at::Tag::data_dependent_output);

  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);

  for (auto& [own, host] : call.written) {
    auto storage = call.back(host.storage());
    auto* impl = own.unsafeGetTensorImpl();
    if (!own.storage().is_alias_of(storage)) impl->set_storage_keep_dtype(storage);
    if (own.sizes() != host.sizes() || own.strides() != host.strides() || own.storage_offset() != host.storage_offset())
      impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
  }
  for (auto i = first; i < stack->size(); ++i) (*stack)[i] = call.back((*stack)[i]);
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  waits += from.is_cpu() != to.is_cpu() && !non_blocking;
  on_host(to).copy_(on_host(from));
  return to;
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_copy_from", copy_from);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  for (auto name : {"convolution", "convolution_backward"})  // their generic kernels only raise
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

TORCH_LIBRARY(standin, m) {
  at::RegisterPrivateUse1HooksInterface(&hooks);
  m.def("on_host(Tensor(a) tensor) -> Tensor(a)", on_host);
  m.def("waits() -> int", []() -> int64_t { return waits; });
  m.def("allow_float64(bool allowed) -> ()", [](bool allowed) { has_float64 = allowed; });
  m.def("generator(int index) -> Generator?", [](int64_t index) { return hooks.getDefaultGenerator(index); });
}
}  // namespace
