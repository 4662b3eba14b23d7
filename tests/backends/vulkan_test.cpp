// What the op suite does not reach: the device's limits, submissions, and a driver that fails.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <numeric>

#include "backends/vulkan/gpu.h"
#include "core/error.h"
#include "core/thread_pool.h"

namespace godwit {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

PFN_vkQueueSubmit real_submit = nullptr;
int submissions = 0;
PFN_vkGetPhysicalDeviceProperties2 real_properties = nullptr;
uint32_t memory_type = 0;

/// The real device, but for its narrowest subgroup, which is `kNarrowing` times narrower.
template <uint32_t kNarrowing>
PFN_vkVoidFunction find_with_subgroups(VkInstance instance, const char* name) {
  const PFN_vkVoidFunction real = vulkan::open_loader()(instance, name);
  if (std::string_view(name) != "vkGetPhysicalDeviceProperties2") return real;
  real_properties = reinterpret_cast<PFN_vkGetPhysicalDeviceProperties2>(real);
  return reinterpret_cast<PFN_vkVoidFunction>(
      +[](VkPhysicalDevice device, VkPhysicalDeviceProperties2* head) {
        real_properties(device, head);
        auto* sizes = static_cast<VkPhysicalDeviceSubgroupSizeControlProperties*>(head->pNext);
        if (sizes &&
            sizes->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES) {
          sizes->minSubgroupSize = sizes->maxSubgroupSize / kNarrowing;
        }
      });
}

class VulkanRuntime : public testing::Test {
 protected:
  void SetUp() override {
    try {
      gpu_ = vulkan::open_gpu();
    } catch (const Error& error) {
      GTEST_SKIP() << "unusable: " << error.what();
    }
    backend_ = vulkan::make_backend(gpu_);
  }

  /// For putting a faulty driver in the real one's place.
  vulkan::Api& driver() { return const_cast<vulkan::Api&>(gpu_->api()); }

  template <class T>
  T* on_device(const std::vector<T>& values) {
    const size_t bytes = values.size() * sizeof(T);
    std::byte* const data = buffers_.emplace_back(backend_->allocate(bytes)).get();
    backend_->upload(data, values.data(), bytes);
    return reinterpret_cast<T*>(data);
  }

  template <class T>
  std::vector<T> on_host(const T* data, size_t count) {
    std::vector<T> values(count);
    backend_->download(values.data(), data, count * sizeof(T));
    return values;
  }

  std::shared_ptr<vulkan::Gpu> gpu_;
  std::unique_ptr<Backend> backend_;
  std::vector<Buffer> buffers_;
};

TEST_F(VulkanRuntime, CopiesLargerThanTheStagingMemoryArriveInOrder) {
  std::vector<uint32_t> values(7'000'001);
  std::iota(values.begin(), values.end(), 0);
  uint32_t* const data = on_device(values);
  values[5] = values.back() = 77;
  backend_->upload(data + 5, &values[5], sizeof(uint32_t));
  backend_->upload(data + values.size() - 1, &values.back(), sizeof(uint32_t));
  EXPECT_TRUE(on_host(data, values.size()) == values);
}

TEST_F(VulkanRuntime, CopiesBetweenPinnedAndDeviceMemory) {
  int* const data = on_device(std::vector{1, 2, 3, 4});
  const Buffer buffer = backend_->allocate_pinned(2 * sizeof(int));
  auto* const pinned = reinterpret_cast<int*>(buffer.get());
  pinned[0] = 9;
  const Transfer both[] = {{data, pinned, sizeof(int)}, {pinned + 1, data + 3, sizeof(int)}};
  backend_->copy_all(both);
  EXPECT_EQ(pinned[1], 4);
  EXPECT_THAT(on_host(data, 4), testing::ElementsAre(9, 2, 3, 4));
}

TEST_F(VulkanRuntime, ALaunchMayHaveMoreWorkgroupsThanADispatch) {
  constexpr int kRows = 10;
  const_cast<vulkan::Adapter&>(gpu_->adapter()).max_groups = 3;
  std::vector<float> x(kRows, -2);
  const Norm norm{.x = {on_device(x), DType::kF32, kRows, 1},
                  .gain = on_device(std::vector{3.0f}),
                  .out = {on_device(x), DType::kF32, kRows, 1}};
  const Op ops[] = {norm};
  backend_->compile(ops, nullptr)->run();
  EXPECT_THAT(on_host(norm.out.row<float>(0), kRows), testing::Each(testing::FloatNear(-3, 1e-5)));
}

TEST_F(VulkanRuntime, OnlyLongWorkIsCutIntoSubmissions) {
  // Nothing runs: the driver is given each submission's semaphore without its commands.
  real_submit = std::exchange(driver().QueueSubmit,
                              [](VkQueue queue, uint32_t, const VkSubmitInfo* info, VkFence fence) {
                                ++submissions;
                                VkSubmitInfo empty = *info;
                                empty.commandBufferCount = 0;
                                return real_submit(queue, 1, &empty, fence);
                              });
  const auto count = [&](int rows, int size, int copies) {
    void* const data = Arena().take(1);
    const Linear linear{.arithmetic = {Precision::kF32, Phase::kPrefill},
                        .x = {data, DType::kF32, rows, size},
                        .projections = {{.weight = {{WeightType::kF32, size, size}, data},
                                         .out = {data, DType::kF32, rows, size}}}};
    const auto executable = backend_->compile(std::vector<Op>(copies, linear), data);
    submissions = 0;
    executable->run();
    return submissions;
  };
  auto& adapter = const_cast<vulkan::Adapter&>(gpu_->adapter());
  adapter.type = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  adapter.traits.cooperative_matrices = true;
  // A submission holds at most 2.5e11 operations, and a product has 2 x rows x size x size.
  EXPECT_EQ(count(64, 1024, 100), 1);
  EXPECT_EQ(count(4096, 4096, 6), 6);
  EXPECT_EQ(count(8192, 8192, 1), 5);
  // Or four times as many, on a card with matrix units.
  adapter.type = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  EXPECT_EQ(count(4096, 4096, 6), 1);
  EXPECT_EQ(count(8192, 8192, 1), 2);
  adapter.traits.cooperative_matrices = false;
  EXPECT_EQ(count(8192, 8192, 1), 5);
}

TEST_F(VulkanRuntime, RandomMatricesShareASubmissionAndArriveInOrder) {
  constexpr int kMatrices = 20;
  const MatrixShape shape{WeightType::kF32, 4, 8};
  real_submit = std::exchange(
      driver().QueueSubmit, [](VkQueue queue, uint32_t n, const VkSubmitInfo* info, VkFence fence) {
        ++submissions;
        return real_submit(queue, n, info, fence);
      });
  submissions = 0;
  std::byte* const data = on_device(std::vector<std::byte>(backend_->packed_bytes(shape)));
  RandomWeights random{.seed = 0, .deviation = 1};
  while (random.seed < kMatrices) {
    ++random.seed;
    backend_->pack_random(shape, random, data);
  }
  const std::vector<std::byte> found = on_host(data, shape.bytes());
  EXPECT_EQ(submissions, 1);
  ThreadPool pool(1);
  EXPECT_EQ(std::memcmp(found.data(), random_matrix(shape, random, pool).data, found.size()), 0);
}

TEST_F(VulkanRuntime, ABorrowedDeviceWithNarrowerSubgroupsIsAskedForFullOnes) {
  if (!gpu_->adapter().full_subgroups) GTEST_SKIP() << "the device cannot be asked";
  const auto is_asked = [&](PFN_vkGetInstanceProcAddr find) {
    return vulkan::Gpu::adopt({driver().instance(), gpu_->adapter().handle, gpu_->device(), find})
        ->adapter()
        .full_subgroups;
  };
  EXPECT_FALSE(is_asked(find_with_subgroups<1>));
  EXPECT_TRUE(is_asked(find_with_subgroups<4>));
}

TEST_F(VulkanRuntime, ADiscreteCardsMemoryIsChosenByItsUse) {
  constexpr VkFlags kLocal = VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT;
  constexpr VkFlags kMapped =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  constexpr VkFlags kCached = VK_MEMORY_PROPERTY_HOST_CACHED_BIT;
  constexpr size_t kWindowBytes = 1 << 20;
  const_cast<vulkan::Adapter&>(gpu_->adapter()).memory = {
      5,
      {{0, 1}, {kLocal | kMapped, 2}, {kLocal, 0}, {kMapped, 1}, {kMapped | kCached, 1}},
      3,
      {{1 << 30, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT},
       {1 << 30, 0},
       {kWindowBytes, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT}}};
  driver().GetBufferMemoryRequirements = [](auto, auto, VkMemoryRequirements* needs) {
    *needs = {kWindowBytes, 256, ~0u};
  };
  // The first choice is noted and granted; the allocation then ends before anything uses it.
  driver().AllocateMemory = [](auto, const VkMemoryAllocateInfo* request, auto, auto) {
    memory_type = request->memoryTypeIndex;
    return VK_SUCCESS;
  };
  driver().BindBufferMemory = [](auto, auto, auto, auto) { return VK_ERROR_OUT_OF_HOST_MEMORY; };
  const auto choice = [&](vulkan::Where where) {
    EXPECT_THROW(vulkan::Allocation(*gpu_, 1, where), Error);
    return memory_type;
  };
  EXPECT_EQ(choice(vulkan::Where::kDevice), 2);
  EXPECT_EQ(choice(vulkan::Where::kHost), 4);
  EXPECT_EQ(choice(vulkan::Where::kWindow), 1);

  driver().GetBufferMemoryRequirements = [](auto, auto, VkMemoryRequirements* needs) {
    *needs = {2 * kWindowBytes, 256, ~0u};
  };
  EXPECT_EQ(choice(vulkan::Where::kWindow), 3);
}

TEST_F(VulkanRuntime, AShaderThatFailsToCompileIsNamedAndTriedAgain) {
  const std::set<vulkan::Kernel> kernels = {{"norm", 64}, {"norm", 128}, {"norm", 256}};
  const auto real =
      std::exchange(driver().CreateComputePipelines,
                    [](auto, auto, auto, auto, auto, auto) { return VK_ERROR_OUT_OF_HOST_MEMORY; });
  EXPECT_THAT([&] { gpu_->prepare(kernels); },
              ThrowsMessage<Error>(HasSubstr("compiling the shader norm")));
  const auto failing = std::exchange(driver().CreateComputePipelines, real);
  gpu_->prepare(kernels);
  driver().CreateComputePipelines = failing;
  std::set<VkPipeline> pipelines;
  for (const vulkan::Kernel& kernel : kernels) pipelines.insert(gpu_->pipeline(kernel));
  EXPECT_EQ(pipelines.size(), kernels.size());
}

TEST_F(VulkanRuntime, AFailedAllocationSaysWhy) {
  EXPECT_THAT([&] { backend_->allocate(backend_->largest_allocation() + 1); },
              ThrowsMessage<Error>(HasSubstr("GB at once")));
  driver().AllocateMemory = [](auto, auto, auto, auto) { return VK_ERROR_OUT_OF_DEVICE_MEMORY; };
  EXPECT_THAT([&] { backend_->allocate(50'000'000); },
              ThrowsMessage<Error>(HasSubstr("0.05 GB on the GPU: the device is out of memory")));
}

TEST_F(VulkanRuntime, ALostDeviceIsAnErrorAndItsMemoryIsStillFreed) {
  const int* const data = on_device(std::vector{1});
  driver().QueueSubmit = [](auto, auto, auto, auto) { return VK_ERROR_DEVICE_LOST; };
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT([&] { on_host(data, 1); }, ThrowsMessage<Error>(HasSubstr("the device was lost")));
  }
  buffers_.clear();
  backend_.reset();
  EXPECT_EQ(gpu_.use_count(), 1);
}

}  // namespace
}  // namespace godwit
