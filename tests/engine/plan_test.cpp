#include "backends/cpu/free_memory.h"
#include "engine/prefill.h"
#include "engine/random_tokens.h"
#include "engine/support.h"
#include "models/random_checkpoint.h"

namespace godwit {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kGiB = size_t{1} << 30;

/// Plans for a GPU, which takes no more than an outline.
class Plan : public testing::Test {
 protected:
  Plan() { backend_.posing_as_gpu_with = 64 * kGiB; }

  static ModelConfig long_hybrid() {
    ModelConfig config = hybrid_config();
    config.trained_context = 1 << 20;
    return config;
  }

  MemoryPlan plan(PlanOptions options) const {
    options.drafts = options.drafts.value_or(0);
    return plan_memory(model_, backend_, options);
  }

  WatchedBackend backend_{DeviceKind::kCpu};
  Model model_ = outline_model(*make_random_checkpoint(long_hybrid(), "q8_0"), backend_, {});
};

TEST_F(Plan, DefaultsToTheTrainedLengthAndTheDevicesChunk) {
  const MemoryPlan gpu = plan({.slots = 3});
  EXPECT_EQ(gpu.capacity.context, 1 << 20);
  EXPECT_EQ(gpu.capacity.pages, 3 << 14);
  EXPECT_EQ(gpu.capacity.chunk, 8192);
  EXPECT_GE(gpu.reserve, kGiB / 2);
  EXPECT_EQ(plan({.useful_context = 300}).capacity.context, 300);
  EXPECT_EQ(plan({.cache_tokens = 5000}).capacity.context, 5000);
  EXPECT_EQ(backend_.counts.allocated, 0);

  backend_.posing_as_gpu_with.reset();
  const MemoryPlan cpu = plan({.context = 1000});
  EXPECT_EQ(cpu.capacity.chunk, 512);
  EXPECT_EQ(cpu.reserve, 0);
}

TEST_F(Plan, CountsTheCacheByPages) {
  // One attention layer: a key and a value of 128 for each token, and an index key for every four.
  const size_t page_bytes = (2 * 128 + 128 / 4) * sizeof(float) * kPageTokens;
  EXPECT_EQ(plan({.precision = Precision::kF32, .context = 65}).cache, 2 * page_bytes);
  EXPECT_EQ(
      plan({.precision = Precision::kF32, .slots = 8, .context = 65, .cache_tokens = 640}).cache,
      10 * page_bytes);
}

TEST_F(Plan, ShrinksTheChunkAndThenTheContext) {
  const size_t with_half_chunk = plan({.chunk = 4096}).total();
  const MemoryPlan tight = plan({.memory_limit = with_half_chunk});
  EXPECT_EQ(tight.capacity.chunk, 4096);
  EXPECT_EQ(tight.capacity.context, 1 << 20);

  const size_t limit = plan({.context = 64000, .chunk = 2048}).total();
  const MemoryPlan tighter = plan({.memory_limit = limit});
  EXPECT_EQ(tighter.capacity.chunk, 2048);
  EXPECT_EQ(tighter.capacity.context, 64000);

  const MemoryPlan needy = plan({.needed_context = 66000, .memory_limit = limit});
  EXPECT_LT(needy.capacity.chunk, 2048);
  EXPECT_GE(needy.capacity.context, 66000);
  EXPECT_LE(needy.total(), limit);
}

TEST_F(Plan, ShrinksTheSharedCacheBeforeAnythingElse) {
  const size_t limit = plan({.slots = 4, .cache_tokens = 3 << 19}).total();
  const MemoryPlan tight = plan({.slots = 4, .memory_limit = limit});
  EXPECT_EQ(tight.capacity.context, 1 << 20);
  EXPECT_EQ(tight.capacity.chunk, 8192);
  EXPECT_EQ(tight.capacity.pages, pages_for(3 << 19));
}

TEST_F(Plan, RefusesWhatWasAskedForAndNamesTheRemedy) {
  const size_t limit = plan({.context = 4096, .chunk = 64}).total();
  EXPECT_ERROR(plan({.context = 1 << 20, .memory_limit = limit}),
               "raise --gpu-memory, or lower --ctx");
  EXPECT_ERROR(plan({.context = 4096, .chunk = 4096, .memory_limit = limit}), "lower --chunk");
  EXPECT_ERROR(plan({.cache_tokens = 1 << 20, .memory_limit = limit}), "lower --cache-tokens");
  EXPECT_ERROR(plan({.slots = 1000, .context = 64, .cache_tokens = 64, .memory_limit = limit}),
               "fewer sequences");
  EXPECT_ERROR(plan({.memory_limit = 1 << 20}), "--gpu-memory allows 1.0 MiB");
  backend_.posing_as_gpu_with = 1 << 20;
  EXPECT_ERROR(plan({}), "has 1.0 MiB; use smaller weights");
}

TEST_F(Plan, CountsTheDriverAndItsPageTablesAgainstALimit) {
  const MemoryPlan unaware = plan({.memory_limit = kGiB});
  backend_.posed_overhead = 600 * kMiB;
  const MemoryPlan aware = plan({.memory_limit = kGiB});
  // Kernel images take 48 MiB, and 64 compiled steps take 9 for each layer.
  EXPECT_EQ(aware.reserve, (600 + 48 + 9 * model_.layers.size()) * kMiB);
  EXPECT_LE(aware.total(), kGiB);
  EXPECT_LT(aware.capacity.context, unaware.capacity.context);
  // What the driver holds is no longer free, and is not charged twice.
  EXPECT_EQ(plan({}).available - aware.reserve, 64 * kGiB - unaware.reserve);

  model_.sizes.ngram_table_bytes = 32 * kGiB;
  EXPECT_EQ(plan({.free_host_bytes = 64 * kGiB}).reserve, aware.reserve + 64 * kMiB);
  EXPECT_EQ(plan({.free_host_bytes = kGiB}).reserve, aware.reserve);
}

TEST_F(Plan, RefusesNothingThatFitsWithTheLeastReserve) {
  PlanOptions options{.context = 4096, .chunk = 64};
  const size_t least = plan(options).total();
  backend_.posed_overhead = 600 * kMiB;
  const size_t with_driver = plan(options).total();
  options.memory_limit = least;
  EXPECT_GT(with_driver, least);
  EXPECT_EQ(plan(options).total(), with_driver);
  EXPECT_EQ(plan(options).available, least);
  options.memory_limit = least - 1;
  EXPECT_ERROR(plan(options), "needs " + format_bytes(with_driver));

  // The same holds of a full card, when page tables make the reserve larger.
  options = {.context = 4096, .chunk = 64, .free_host_bytes = 1024 * kGiB};
  model_.sizes.ngram_table_bytes = 512 * kGiB;
  model_.experts.clear();
  backend_.posing_as_gpu_with = least;
  EXPECT_GT(plan(options).total(), plan(options).available);
  backend_.posing_as_gpu_with = least - 1;
  EXPECT_ERROR(plan(options), "reserve 1.65 GiB");
}

TEST_F(Plan, MakesRoomForAsManyDraftsAsFit) {
  const auto drafts = [&](const PlanOptions& options) {
    return plan_memory(model_, backend_, options).capacity.drafts;
  };
  const auto bytes_with = [&](int count) {
    return plan({.context = 4096, .chunk = 64, .drafts = count}).total();
  };
  for (const auto& [room, taken] : {std::pair{7, 7}, {6, 3}, {3, 3}, {2, 0}}) {
    EXPECT_EQ(drafts({.context = 4096, .chunk = 64, .memory_limit = bytes_with(room)}), taken);
  }
  EXPECT_EQ(drafts({.slots = 9, .context = 64}), 0);
  EXPECT_EQ(drafts({.slots = 9, .context = 64, .drafts = 2}), 2);
  EXPECT_ERROR(drafts({.context = 4096, .chunk = 64, .drafts = 4, .memory_limit = bytes_with(3)}),
               "lower --draft");
}

TEST_F(Plan, RefusesAbsurdCounts) {
  EXPECT_ERROR(plan({.context = 0}), "--ctx must be from 1");
  EXPECT_ERROR(plan({.context = INT32_MAX}), "--ctx must be from 1");
  EXPECT_ERROR(plan({.chunk = INT32_MAX}), "--chunk must be from 1");
  EXPECT_ERROR(plan({.slots = -1}), "sequences must be from 1");
  EXPECT_ERROR(plan({.context = 100, .cache_tokens = 99}), "raise --cache-tokens");
  EXPECT_ERROR(plan({.precision = Precision::kF32, .cache_tokens = kMaxCacheTokens}), "TiB");
}

TEST_F(Plan, PinsTheNgramTableForAGpuWhenThereIsRoom) {
  const size_t table = model_.sizes.ngram_table_bytes;
  EXPECT_TRUE(plan({.free_host_bytes = 2 * table}).pin_ngram_table);
  EXPECT_FALSE(plan({.free_host_bytes = table}).pin_ngram_table);
  EXPECT_FALSE(
      plan({.ngram_table = NgramPlacement::kMapped, .free_host_bytes = kGiB}).pin_ngram_table);
  EXPECT_TRUE(
      plan({.ngram_table = NgramPlacement::kPinned, .free_host_bytes = table}).pin_ngram_table);
  EXPECT_ERROR(plan({.ngram_table = NgramPlacement::kPinned, .free_host_bytes = table - 1}),
               "use --ngram-table mapped");
  backend_.posing_as_gpu_with.reset();
  EXPECT_FALSE(plan({.context = 64, .free_host_bytes = kGiB}).pin_ngram_table);
}

TEST_F(Plan, KeepsEveryAllocationUnderTheDevicesCap) {
  backend_.allocation_cap = 32 << 20;
  const MemoryPlan capped = plan({.slots = 4});
  EXPECT_EQ(capped.capacity.context, 1 << 17);  // keys take 256 bytes a token
  EXPECT_EQ(capped.capacity.pages, pages_for(1 << 17));
  EXPECT_LE(capped.scratch, backend_.allocation_cap);
  EXPECT_ERROR(plan({.chunk = 2 * capped.capacity.chunk, .needed_context = 8192}),
               "at most 32.0 MiB at once; lower --chunk");
  EXPECT_ERROR(plan({.context = 1 << 18}), "64.0 MiB in one piece");
  EXPECT_ERROR(plan({.context = 64, .cache_tokens = 1 << 18}), "lower --cache-tokens");

  model_.sizes.ngram_table_bytes = backend_.allocation_cap + 1;
  EXPECT_FALSE(plan({.free_host_bytes = kGiB}).pin_ngram_table);
  EXPECT_ERROR(plan({.ngram_table = NgramPlacement::kPinned, .free_host_bytes = kGiB}),
               "pins at most 32.0 MiB at once; use --ngram-table mapped");

  backend_.allocation_cap = 1 << 16;
  EXPECT_ERROR(outline_model(*make_random_checkpoint(dense_config(), "bf16"), backend_, {}),
               "output.weight: it takes 128.0 KiB");
}

TEST(Chunks, EndAtMultiplesOf64UnlessTheyEndThePrompt) {
  EXPECT_EQ(next_chunk({.chunk = 512}, 0, 1000).rows, 512);
  EXPECT_EQ(next_chunk({.chunk = 512}, 10, 1000).rows, 502);
  EXPECT_EQ(next_chunk({.chunk = 100}, 0, 1000).rows, 64);
  EXPECT_EQ(next_chunk({.chunk = 64}, 63, 1000).rows, 1);
  EXPECT_EQ(next_chunk({.chunk = 100}, 10, 100).rows, 100);
  EXPECT_EQ(next_chunk({.chunk = 13}, 60, 1000).rows, 4);
  EXPECT_EQ(next_chunk({.chunk = 64}, 0, 1).phase, Phase::kPrefill);
  EXPECT_EQ(next_chunk({.chunk = 1}, 0, 1000).phase, Phase::kDecode);
}

TEST(RandomTokens, RepeatNoneUntilAllHaveCome) {
  RandomTokens deck(100);
  const std::vector<int32_t> first = deck.take(100);
  const std::vector<int32_t> second = deck.take(100);
  std::vector<int32_t> all(100);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_TRUE(std::is_permutation(all.begin(), all.end(), first.begin()));
  EXPECT_TRUE(std::is_permutation(all.begin(), all.end(), second.begin()));
  EXPECT_NE(first, second);
}

TEST(FreeHostMemory, CountsWhatAContainerCannotReclaim) {
  const ScratchFolder root;
  const auto meminfo = root.write("meminfo", "MemFree: 1 kB\nMemAvailable: 8 kB\n");
  const auto free_with = [&](const std::string& file, std::string_view text) {
    root.write(file, text);
    return cpu::free_host_memory(meminfo, root.path());
  };
  EXPECT_EQ(free_with("memory.stat", "anon 100\nfile 3000\nshmem 2000\nshmem_thp 7\n"), 8192);
  EXPECT_EQ(free_with("memory.max", "5000\n"), 2900);
  EXPECT_EQ(free_with("memory.max", "2000\n"), 0);
  EXPECT_EQ(free_with("memory.max", "max\n"), 8192);
  root.write("memory/memory.stat", "total_cache 3000\ntotal_rss 100\ntotal_shmem 2000\n");
  EXPECT_EQ(free_with("memory/memory.limit_in_bytes", "6000\n"), 3900);
}

}  // namespace
}  // namespace godwit
