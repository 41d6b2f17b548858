/* Uses symfuse.h beside declarations like those of nccl.h, as C and as C++. */

#include <symfuse.h>

typedef enum { ncclSuccess = 0, ncclInvalidArgument = 4 } ncclResult_t;
typedef enum { ncclFloat32 = 7 } ncclDataType_t;
typedef enum { ncclMax = 2 } ncclRedOp_t;

typedef char hasNcclsValues[+symfuseInvalidArgument == +ncclInvalidArgument && +symfuseFloat32 == +ncclFloat32 &&
                            +symfuseMax == +ncclMax ? 1 : -1];

int reduce(ncclComm_t ncclComm, float* data, cudaStream_t stream) {
  symfuseConfig_t config = SYMFUSE_CONFIG_INITIALIZER;
  symfuseComm_t comm;
  return symfuseCommCreate(&comm, ncclComm, &config) == symfuseSuccess &&
         symfuseAllReduce(data, data, 1, ncclFloat32, ncclMax, comm, stream) == ncclSuccess &&
         symfuseAllReduce(data, data, 1, symfuseFloat32, symfuseMax, comm, stream) == symfuseSuccess;
}

int normalise(void* data, const float* weight, symfuseComm_t comm, cudaStream_t stream) {
  symfuseNormOptions_t options = SYMFUSE_NORM_OPTIONS_INITIALIZER;
  options.format = symfuseNormUnquantised;
  options.hasFloatWeight = 1;
  return symfuseAllReduceRmsNormWith(data, NULL, weight, data, 1, 8, 1e-6f, symfuseBfloat16, &options, comm, stream);
}

int route(void* data, int32_t* ids, symfuseComm_t comm, cudaStream_t stream) {
  symfuseMoeOptions_t options = SYMFUSE_MOE_OPTIONS_INITIALIZER;
  symfuseMoeRoutes_t routes = SYMFUSE_MOE_ROUTES_INITIALIZER;
  symfuseMoeTokens_t tokens = SYMFUSE_MOE_TOKENS_INITIALIZER;
  symfuseMoeRows_t rows = SYMFUSE_MOE_ROWS_INITIALIZER;
  symfuseInboxOptions_t inboxOptions = SYMFUSE_INBOX_OPTIONS_INITIALIZER;
  symfuseMoe_t moe;
  symfuseInbox_t inbox;
  options.layout = symfuseMoeByExpert;
  options.dataType = ncclFloat32;
  routes.ids = ids;
  return symfuseMoeCreate(&moe, comm, &options) || symfuseMoeDispatch(&tokens, &routes, &rows, moe, stream) ||
         symfuseMoeCombine(&rows, &routes, data, moe, stream) || symfuseInboxCreate(&inbox, comm, &inboxOptions);
}
