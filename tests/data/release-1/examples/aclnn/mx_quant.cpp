// Add, RMSNorm and MXFP8 in one operator. It prints the bytes of each output.
#include "aclnnop/aclnn_add_rms_norm_dynamic_mx_quant.h"
#include "owners.hpp"

int main() try {
    constexpr int64_t rows = 3, width = 96, scale_pairs = (width + 63) / 64;
    Session session;
    Tensor x1 = sawtooth({rows, width}, ACL_BF16, 5, 1.0f / 16), x2 = sawtooth({rows, width}, ACL_BF16, 11, 1.0f / 512);
    Tensor gamma = sawtooth({width}, ACL_BF16, 3, 1.0f / 32);
    Tensor y({rows, width}, ACL_FLOAT8_E4M3FN, 1), sum({rows, width}, ACL_BF16, 2);
    Tensor scales({rows, scale_pairs, 2}, ACL_FLOAT8_E8M0, 1), rstd({rows, 1}, ACL_FLOAT, 4);

    char round_mode[] = "rint";
    run(session, aclnnAddRmsNormDynamicMxQuantGetWorkspaceSize, aclnnAddRmsNormDynamicMxQuant, x1, x2, gamma,
        /* beta */ nullptr, /* epsilon */ 1e-6, /* scaleAlg */ 0, +round_mode, ACL_FLOAT8_E4M3FN, /* outputRstd */ true,
        y, sum, scales, rstd);

    y.print("y");
    sum.print("sum");
    scales.print("scales");
    rstd.print("rstd");
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
