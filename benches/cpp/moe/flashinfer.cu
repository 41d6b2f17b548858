// The only file that includes FlashInfer, whose sources `make` fetches.

#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu"
// What those kernels' launches call.
#include "cpp/common/envUtils.cpp"
#include "cpp/common/logger.cpp"
#include "cpp/common/stringUtils.cpp"
#include "cpp/common/tllmException.cpp"
// Last, as its constants have the names of FlashInfer's template parameters.
#include "flashinfer.cuh"

namespace moe = tensorrt_llm::kernels::moe_comm;

// Enough for a flag or a counter for each rank, in both of the sets that it alternates between.
constexpr int WORDS = 64;
// About two seconds.
constexpr int64_t TIMEOUT_CYCLES = 4'000'000'000;

static moe::MoeA2ADispatchParams own_dispatch(const Batch& batch, int rank, int ranks, int tokens, bool starts_early) {
  moe::MoeA2ADispatchParams call{};
  call.ep_size = ranks;
  call.ep_rank = rank;
  call.num_experts = EXPERTS;
  call.local_num_tokens = call.max_tokens_per_rank = tokens;
  call.top_k = TOP_K;
  call.token_selected_experts = batch.ids;
  call.num_payloads = 3;
  call.payloads[0] = {batch.tokens, sizeof(bf16), HIDDEN};
  call.payloads[1] = {batch.ids, sizeof(int), TOP_K};
  call.payloads[2] = {batch.weights, sizeof(float), TOP_K};
  call.flag_val = zeros<uint32_t>(WORDS);
  call.local_token_counter = zeros<int>(WORDS);
  call.send_counters = zeros<int>(WORDS);
  call.topk_target_ranks = zeros<int>(tokens * TOP_K);
  call.topk_target_indices = zeros<int>(tokens * TOP_K);
  call.enable_pdl = starts_early;
  call.timeout_cycles = TIMEOUT_CYCLES;
  return call;
}

// The results are where the rows arrived, so nothing is staged.
static moe::MoeA2ACombineParams own_combine(const moe::MoeA2ADispatchParams& dispatch, bf16* results, bf16* output) {
  moe::MoeA2ACombineParams call{};
  call.ep_size = dispatch.ep_size;
  call.ep_rank = dispatch.ep_rank;
  call.local_num_tokens = call.max_tokens_per_rank = dispatch.local_num_tokens;
  call.top_k = TOP_K;
  call.source_payload = results;
  call.source_stride_per_token = call.workspace_stride_per_token = HIDDEN * sizeof(bf16);
  call.wire_bytes_per_token = call.reduce_stride_per_token = HIDDEN * sizeof(bf16);
  call.output_data = output;
  call.elements_per_token = HIDDEN;
  call.dtype = tensorrt_llm::DataType::kBF16;
  call.flag_val = dispatch.flag_val;
  call.topk_target_ranks = dispatch.topk_target_ranks;
  call.topk_target_indices = dispatch.topk_target_indices;
  call.enable_pdl = dispatch.enable_pdl;
  call.timeout_cycles = TIMEOUT_CYCLES;
  return call;
}

RoundTrip set_up_flashinfer(const std::vector<Batch>& batches, const std::vector<Rows>& rows, int tokens,
                            bool starts_early) {
  const int ranks = batches.size();
  std::vector<moe::MoeA2ADispatchParams> dispatches;
  std::vector<moe::MoeA2ACombineParams> combines;
  for (int rank = 0; rank < ranks; rank++) {
    dispatches.push_back(own_dispatch(batches[rank], rank, ranks, tokens, starts_early));
    combines.push_back(own_combine(dispatches[rank], rows[rank].data, batches[rank].output));
  }
  for (int owner = 0; owner < ranks; owner++) {
    int* counters = zeros<int>(WORDS);
    uint32_t *dispatch_flags = zeros<uint32_t>(WORDS), *combine_flags = zeros<uint32_t>(WORDS);
    combines[owner].recv_counters = counters;
    for (int rank = 0; rank < ranks; rank++) {
      dispatches[rank].recv_counters[owner] = counters;
      dispatches[rank].completion_flags[owner] = dispatch_flags;
      dispatches[rank].recv_buffers[owner][0] = rows[owner].data;
      dispatches[rank].recv_buffers[owner][1] = rows[owner].ids;
      dispatches[rank].recv_buffers[owner][2] = rows[owner].weights;
      combines[rank].completion_flags[owner] = combine_flags;
      combines[rank].combine_input_buffers[owner] = reinterpret_cast<uint8_t*>(rows[owner].data);
    }
  }
  return [dispatches, combines](int rank, cudaStream_t stream) {
    moe::MoeA2ADispatchParams dispatch = dispatches[rank];
    moe::MoeA2ACombineParams combine = combines[rank];
    dispatch.stream = combine.stream = stream;
    moe::moe_a2a_prepare_dispatch_launch(dispatch);
    moe::moe_a2a_dispatch_launch(dispatch);
    moe::moe_a2a_prepare_combine_launch(combine);
    moe::moe_a2a_combine_launch(combine);
  };
}
