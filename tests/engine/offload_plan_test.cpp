// Where a plan puts the experts that do not fit.
#include "engine/card.h"
#include "engine/offloading.h"

namespace godwit {
namespace {

constexpr size_t kAmpleHost = size_t{1} << 40;

class OffloadPlan : public testing::Test {
 protected:
  static ModelConfig many_experts() {
    ModelConfig config = offload_config();
    config.moe->experts = 64;
    return config;
  }

  /// With that many bytes fewer than the resident model needs.
  MemoryPlan short_by(size_t bytes, size_t free_host_bytes = kAmpleHost) const {
    PlanOptions options{.context = 128, .chunk = 64, .drafts = 2};
    options.memory_limit = plan_memory(outline_, card_, options).total() - bytes;
    options.free_host_bytes = free_host_bytes;
    return plan_memory(outline_, card_, options);
  }

  Card card_;
  std::unique_ptr<Checkpoint> checkpoint_ = make_random_checkpoint(many_experts(), "q8_0");
  Model outline_ = outline_model(*checkpoint_, card_, {.draft_head = true});
  size_t layer_bytes_ = 64 * outline_.experts.front().bytes();
};

TEST_F(OffloadPlan, GivesTheCacheWhatRemainsAndKeepsToTheLimit) {
  EXPECT_EQ(short_by(0).offloaded, 0);
  EXPECT_EQ(short_by(1).capacity.cached_experts, 63);
  const MemoryPlan least = short_by(4 * layer_bytes_ - 16384);
  EXPECT_EQ(least.capacity.cached_experts, 10);
  EXPECT_GT(least.shared_scratch + least.shared_workspace, 9 * outline_.bytes_per_expert(4));
  EXPECT_ERROR(short_by(5 * layer_bytes_), "raise --gpu-memory");

  const MemoryPlan plan = short_by(3 * layer_bytes_);
  EXPECT_EQ(plan.capacity.offloaded_layers, 4);
  EXPECT_EQ(plan.capacity.cached_experts, 10 + 16);  // one in place of the embedding
  const Model model = load_model(
      *checkpoint_, card_,
      {.draft_head = true, .offloaded_layers = 4, .offloads_embedding = true, .threads = 1});
  EXPECT_EQ(card_.device_bytes, plan.weights);
  EXPECT_EQ(card_.pinned_bytes, plan.offloaded + plan.offloaded_embedding);
  // Loading passes experts through memory that the reserve covers.
  EXPECT_LE(card_.peak_device_bytes, plan.available);
  card_.peak_device_bytes = 0;
  Engine engine(card_, model, plan, "the-model");
  EXPECT_EQ(serve(engine, 4).back().error, "");
  EXPECT_EQ(card_.peak_device_bytes, plan.total() - plan.reserve);
  EXPECT_LE(plan.total(), plan.available);
}

TEST_F(OffloadPlan, GivesTheEmbeddingsRoomToExpertsUnlessItIsTheHead) {
  ModelConfig config = many_experts();
  config.vocab_size = 8192;
  outline_ = outline_model(*make_random_checkpoint(config, "q8_0"), card_, {.draft_head = true});
  const MemoryPlan plan = short_by(3 * layer_bytes_);
  EXPECT_EQ(plan.offloaded_embedding, card_.packed_bytes(outline_.embedding));
  EXPECT_EQ(plan.capacity.cached_experts, 29 + 11);
  EXPECT_EQ(short_by(layer_bytes_ / 4).capacity.cached_experts, 63);

  outline_.config.tied_embeddings = true;
  EXPECT_EQ(short_by(3 * layer_bytes_).capacity.cached_experts, 29);
}

TEST_F(OffloadPlan, KeepsLayersOnTheDeviceWhenTheHostIsShortAndThenRefuses) {
  const size_t shortfall = 3 * layer_bytes_ / 2;
  const size_t needed = ceil_div(2 * layer_bytes_, 7) * 8;
  const MemoryPlan plan = short_by(shortfall, needed);
  EXPECT_EQ(plan.capacity.offloaded_layers, 2);
  EXPECT_EQ(plan.capacity.cached_experts, 2 * 10 + 15);
  EXPECT_FALSE(plan.pin_ngram_table);
  EXPECT_EQ(plan.offloaded_embedding, 0);
  EXPECT_ERROR(short_by(shortfall, needed - 8), "given " + format_bytes(needed) + " of free host");
}

TEST_F(OffloadPlan, LeavesExpertsInTheirFilesWhenNothingElseFits) {
  const StoredExperts checkpoint;
  const Model outline = outline_model(checkpoint, card_, {.draft_head = true});
  const size_t all_experts = 16 * outline.bytes_per_expert(4);
  PlanOptions options{.context = 128, .chunk = 64, .drafts = 2, .has_files = true};
  options.memory_limit = plan_memory(outline, card_, options).total() - all_experts / 2;
  options.free_host_bytes = all_experts / 8;
  EXPECT_ERROR(plan_memory(outline, card_, options), "of free host memory");
  options.free_host_bytes = 2 * all_experts;
  EXPECT_FALSE(plan_memory(outline, card_, options).capacity.maps_experts);

  options.free_host_bytes = all_experts / 3;
  const MemoryPlan plan = plan_memory(outline, card_, options);
  ASSERT_TRUE(plan.capacity.maps_experts);
  EXPECT_GT(plan.capacity.cached_experts, 0);
  EXPECT_FALSE(plan.pin_ngram_table);
  const Model model =
      load_model(checkpoint, card_,
                 {.draft_head = true, .offloaded_layers = 4, .maps_experts = true, .threads = 1});
  EXPECT_EQ(card_.pinned_bytes, 0);
  Engine engine(card_, model, plan, "the-model");
  EXPECT_EQ(serve(engine, 4).back().error, "");
  EXPECT_EQ(card_.peak_device_bytes, plan.total() - plan.reserve);
  EXPECT_LE(plan.total(), plan.available);

  MemoryPlan unmapped = plan;
  unmapped.capacity.maps_experts = false;
  unmapped.capacity.cached_experts = 0;
  EXPECT_ERROR(Engine(card_, model, unmapped, "the-model"), "left in their files");
}

TEST_F(OffloadPlan, OffloadsNothingIfTheCacheWouldHoldItAll) {
  const Model model = outline_model(*mixed_checkpoint(), card_, {});
  PlanOptions options{.context = 4096, .chunk = 256, .drafts = 0, .free_host_bytes = kAmpleHost};
  options.memory_limit = plan_memory(model, card_, options).total() + (1 << 16);
  options.chunk.reset();
  const MemoryPlan plan = plan_memory(model, card_, options);
  EXPECT_EQ(plan.offloaded, 0);
  EXPECT_EQ(plan.capacity.chunk, 256);
}

TEST_F(OffloadPlan, PrefersOffloadingToAShortContextButNeverOnTheHost) {
  outline_.config.trained_context = 1 << 20;
  PlanOptions options{.chunk = 64, .drafts = 0, .useful_context = 30000};
  options.memory_limit = plan_memory(outline_, card_, options).total() - layer_bytes_;
  EXPECT_LT(plan_memory(outline_, card_, options).capacity.context, 30000);
  options.free_host_bytes = kAmpleHost;
  EXPECT_EQ(plan_memory(outline_, card_, options).capacity.context, 30000);

  card_.posing_as_gpu_with.reset();
  options.memory_limit = outline_.sizes.device_bytes / 2;
  EXPECT_ERROR(plan_memory(outline_, card_, options), "--gpu-memory allows");
}

TEST_F(OffloadPlan, GivesUpDefaultDraftsBeforeItOffloads) {
  outline_.config.trained_context = 1 << 20;
  PlanOptions options{
      .chunk = 64, .drafts = 3, .useful_context = 30000, .free_host_bytes = kAmpleHost};
  options.memory_limit = plan_memory(outline_, card_, options).total() - layer_bytes_ / 2;
  EXPECT_GT(plan_memory(outline_, card_, options).offloaded, 0);

  options.drafts.reset();
  const MemoryPlan plan = plan_memory(outline_, card_, options);
  EXPECT_EQ(plan.offloaded, 0);
  EXPECT_EQ(plan.capacity.drafts, 0);
  EXPECT_EQ(plan.capacity.context, 30000);
}

}  // namespace
}  // namespace godwit
