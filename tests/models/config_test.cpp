// Configurations from config.json.
#include <nlohmann/json.hpp>

#include "core/support.h"
#include "formats/exercise.h"
#include "models/random_checkpoint.h"
#include "models/readers.h"

namespace godwit {
namespace {

using nlohmann::json;
using testing::ElementsAre;

/// The sizes of Qwen3.8-Flash-Next that are not transformers' defaults.
json flash_next() {
  return json::parse(R"({
      "model_type": "qwen4_exp_text", "hidden_size": 2560, "num_hidden_layers": 48,
      "num_attention_heads": 24, "linear_num_value_heads": 48, "max_position_embeddings": 262144,
      "moe_intermediate_size": 640, "shared_expert_intermediate_size": 640,
      "output_gate_type": "sigmoid", "indexer_n_heads": 4, "indexer_kv_heads": 1,
      "indexer_head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4,
      "ple_layer_ids": [2], "eos_token_id": 248044, "mtp_num_hidden_layers": 1,
      "rope_parameters": {"rope_theta": 10000000, "partial_rotary_factor": 0.25}})");
}

ModelConfig flash_next_with(const std::string& members) {
  json text = flash_next();
  text.update(json::parse("{" + members + "}"));
  return config_from_json({{"model_type", "qwen4_exp"}, {"text_config", text}}, "file");
}

ModelConfig parse(const std::string& model_type, const std::string& members = "") {
  json config = json::parse("{" + members + "}");
  config["model_type"] = model_type;
  return config_from_json(config, "file");
}

TEST(Config, DescribesFlashNext) {
  const ModelConfig config = flash_next_with("");
  EXPECT_EQ(architecture_name(config.architecture), "qwen4_exp");
  ASSERT_EQ(config.layers.size(), 48);
  for (int i = 0; i < 48; ++i) EXPECT_EQ(config.layers[i] == TokenMixer::kAttention, i % 4 == 3);
  EXPECT_EQ(config.mtp_layers, 1);
  EXPECT_EQ(config.rope.dims, 64);
  EXPECT_EQ(config.streams(), 4);
  EXPECT_EQ(config.indexer->top_blocks, 512);
  EXPECT_EQ(config.moe->experts_used, 10);
  EXPECT_TRUE(config.gated_delta->sigmoid_gate && !config.gated_delta->tiled_heads);
  EXPECT_TRUE(config.attention.gated && config.attention.qk_norm && config.moe->renormalize);
}

TEST(Config, DerivesTheHashConstantsOfTheReleasedModel) {
  const PleConfig ple = *flash_next_with("").ple;
  EXPECT_EQ(ple.layer, 1);
  EXPECT_EQ(ple.row_width, 160);
  EXPECT_THAT(ple.multipliers, ElementsAre(23703573157769, 20109073645365, 8052911324071));
  EXPECT_EQ(ple.head_sizes.front(), 20'000'003);
  EXPECT_EQ(ple.head_sizes.back(), 20'000'171);
  EXPECT_EQ(ple.head_offsets.back() + ple.head_sizes.back(), 320'001'446);
  EXPECT_EQ(ple.table_rows, 320'001'536);
}

TEST(Config, FallsBackOnEachArchitecturesDefaults) {
  const AttentionConfig llama = parse("llama", R"("num_attention_heads": 64)").attention;
  EXPECT_EQ(llama.kv_heads, 64);
  EXPECT_EQ(llama.head_dim, 64);
  EXPECT_FALSE(llama.qk_norm || llama.gated);
  EXPECT_EQ(parse("qwen3", R"("num_attention_heads": 64)").attention.kv_heads, 32);
  EXPECT_EQ(parse("qwen3", R"("hidden_size": 1024)").attention.head_dim, 128);
  EXPECT_EQ(
      parse("qwen3", R"("num_attention_heads": 8, "num_key_value_heads": null)").attention.kv_heads,
      8);
  EXPECT_EQ(parse("qwen3_5_text").rope.dims, 64);
  EXPECT_EQ(parse("qwen3_5_moe").moe->experts, 256);
}

TEST(Config, AcceptsOtherSpellings) {
  EXPECT_THAT(flash_next_with(R"("num_hidden_layers": 4, "layer_types": ["full_attention",
                  "linear_attention", "qwen_sparse_attention", "indexed_attention"])")
                  .layers,
              ElementsAre(TokenMixer::kAttention, TokenMixer::kGatedDelta, TokenMixer::kAttention,
                          TokenMixer::kAttention));
  EXPECT_EQ(flash_next_with(R"("eos_token_id": [7, 8])").ple->boundary_token, 7);
  EXPECT_EQ(flash_next_with(R"("hidden_size": 2560.0)").hidden_size, 2560);
  EXPECT_EQ(parse("llama", R"("rope_theta": 5e5, "rope_scaling": null)").rope.theta, 5e5);
  EXPECT_TRUE(
      parse("qwen3_5", R"("tie_word_embeddings": true, "text_config": {})").tied_embeddings);
}

// The sizes are those that other projects have published from the files' headers.
TEST(RandomMix, HasTheExpertsOfUnslothsFiles) {
  const auto expert_bytes = [](std::string_view mix) {
    const auto checkpoint = make_random_checkpoint(flash_next_with(""), mix);
    int64_t bytes = 0;
    for (int layer = 0; layer < 48; ++layer) {
      for (const char* part : {"gate", "up", "down"}) {
        const std::string name = fmt::format("blk.{}.ffn_{}_exps.weight", layer, part);
        const auto [rows, cols] = part[0] == 'd' ? std::pair(2560, 640) : std::pair(640, 2560);
        bytes += 512 * checkpoint->experts(name, 1, rows, cols)[0].bytes();
      }
    }
    return bytes;
  };
  EXPECT_EQ(expert_bytes("ud-iq4_xs"), 59'519'795'200);
  EXPECT_NEAR(double(expert_bytes("ud-q4_k_xl")) / (1 << 30), 71.7, 0.05);
}

TEST(Config, RefusesByNameWhatItCannotRun) {
  EXPECT_ERROR(parse("gemma3"),
               "file: architecture \"gemma3\" is not supported (godwit runs llama");
  EXPECT_ERROR(config_from_json(json::array(), "file"), "is not a JSON object");
  EXPECT_ERROR(config_from_json(json::object(), "file"), "file: model_type is missing");
  EXPECT_ERROR(parse("llama", R"("partial_rotary_factor": 0.5)"), "rotary dimensions is 64");
  const std::pair<const char*, const char*> cases[] = {
      {R"("attention_bias": true)", "attention_bias true is not supported"},
      {R"("mlp_bias": true)", "mlp_bias true is not"},
      {R"("use_sliding_window": true)", "use_sliding_window true is not"},
      {R"("attn_output_gate": false)", "attn_output_gate false is not"},
      {R"("hidden_act": "gelu")", "hidden_act \"gelu\" is not"},
      {R"("output_gate_type": "tanh")", "output_gate_type \"tanh\" is not"},
      {R"("quantization_config": {"quant_method": "gptq"})", "method \"gptq\" is not"},
      {R"("decoder_sparse_step": 2)", "decoder_sparse_step 2 is not"},
      {R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])", "sliding_attention"},
      {R"("layer_types": ["full_attention"])", "num_hidden_layers (48) names"},
      {R"("rope_scaling": {"type": "dynamic"})", "rope scaling \"dynamic\" is not"},
      {R"("rope_scaling": {"type": "yarn"})", "factor is missing"},
      {R"("rope_scaling": {"factor": 4})", "rope_type is missing"},
      {R"("ple_layer_ids": [2, 3])", "several PLE layers"},
      {R"("ple_layer_ids": [0])", "PLE layer"},
      {R"("ple_embed_dim": 100)", "not a multiple of the 16 n-gram heads"},
      {R"("eos_token_id": null)", "eos_token_id is missing"},
      {R"("ngram_size": 5)", "ngram_size: expected an integer from 2 to 4, found 5"},
      {R"("ngram_vocab_size_base": 2000000000)", "number of rows"},
      {R"("indexer_kv_heads": 2)", "indexer_kv_heads 2 is not"},
      {R"("indexer_budget": 2050)", "not a whole number of blocks"},
      {R"("indexer_budget": 4096)", "budget in blocks is 1024, expected 1 to 512"},
      {R"("indexer_budget": 12, "indexer_compress_ratio": 3)", "compress ratio is 3"},
      {R"("indexer_compress_ratio": 32)", "compress ratio is 32"},
      {R"("indexer_head_dim": 32)", "indexer head size is 32, expected 64"},
      {R"("num_key_value_heads": 5)", "expected a multiple of 5"},
      {R"("num_experts": 8)", "experts per token is 10, expected 1 to 8"},
      {R"("hidden_size": "2560")", "hidden_size: expected an integer"},
      {R"("rms_norm_eps": -1)", "norm epsilon is -1"},
  };
  for (const auto& refusal : cases) EXPECT_ERROR(flash_next_with(refusal.first), refusal.second);
}

TEST(Config, AnyValueForAnyKeyIsReadOrRefused) {
  const json values = json::parse(
      R"([null, true, -1, 0, 1, 0.5, 2147483647, 1e300, "", [], [[]], [2147483647], {}, {"type": 1}])");
  json sound = flash_next();
  sound.update(json::parse(R"({"head_dim": 256, "vocab_size": 248320, "seed": 1, "ngram_size": 3,
      "heads_per_ngram": 8, "ngram_vocab_size_base": 50, "full_attention_interval": 4})"));
  sound["rope_parameters"].update(json::parse(R"({"factor": 4, "beta_fast": 32, "mscale": 1,
      "mscale_all_dim": 1, "low_freq_factor": 1, "high_freq_factor": 4,
      "original_max_position_embeddings": 100})"));
  for (const char* scaling : {"yarn", "llama3"}) {
    sound["rope_parameters"]["rope_type"] = scaling;
    const json leaves = sound.flatten();
    int accepted = 0;
    for (const auto& leaf : leaves.items()) {
      for (const json& value : values) {
        json changed = sound;
        changed[json::json_pointer(leaf.key())] = value;
        accepted += succeeds([&] {
          const RopeFrequencies rope = rope_frequencies(config_from_json(changed, "file").rope);
          EXPECT_THAT(rope.radians_per_position, testing::Each(testing::Gt(0))) << changed;
        });
      }
    }
    EXPECT_GT(accepted, leaves.size()) << scaling;
  }
}

TEST(Config, YarnExtendsTheContext) {
  const std::string yarn = R"("rope_scaling": {"type": "yarn", "factor": 4,
      "original_max_position_embeddings": 32768}, "max_position_embeddings": 40960)";
  EXPECT_EQ(parse("qwen3", yarn).trained_context, 131072);
}

// The values are those of transformers 5.27.
TEST(Rope, HasTheFloat32FrequenciesOfTransformers) {
  const auto sampled = [](const std::string& parameters, int head_dim = 64, double theta = 1e7) {
    const std::string members =
        fmt::format(R"("head_dim": {}, "rope_theta": {}, "rope_parameters": {{{}}})", head_dim,
                    theta, parameters);
    const auto [all, amplitude] = rope_frequencies(parse("llama", members).rope);
    return std::vector{all[1], all[all.size() / 2], all[all.size() / 2 + 2], all.back(), amplitude};
  };
  EXPECT_THAT(sampled(""),
              ElementsAre(0.6042964f, 0.0003162278f, 0.00011547819f, 1.6548171e-07f, 1));
  EXPECT_THAT(sampled(R"("type": "linear", "factor": 3)"),
              ElementsAre(0.20143212f, 0.000105409265f, 3.849273e-05f, 5.516057e-08f, 1));
  const std::string yarn = R"("rope_type": "yarn", "original_max_position_embeddings": 262144, )";
  EXPECT_THAT(sampled(yarn + R"("factor": 4)"),
              ElementsAre(0.6042964f, 0.00025693508f, 7.217387e-05f, 4.1370427e-08f, 1.13862944f));
  EXPECT_THAT(sampled(yarn + R"("factor": 2.5, "truncate": false, "beta_fast": 16, "mscale": 1,
                                "mscale_all_dim": 0.5)"),
              ElementsAre(0.6042964f, 0.0003030295f, 8.5484106e-05f, 6.619268e-08f, 1.04380752f));
  // GGUF stores this scaling as divisors, which round the blended frequencies differently.
  EXPECT_THAT(sampled(R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                  "high_freq_factor": 4, "original_max_position_embeddings": 8192)",
                      128, 5e5),
              ElementsAre(0.8146172f, testing::FloatEq(0.000524846f),
                          testing::FloatEq(0.00017850779f), 3.068926e-07f, 1));
}

}  // namespace
}  // namespace godwit
