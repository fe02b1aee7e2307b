// A hyper-connection around a sublayer that returns its input: pre + Sinkhorn, then post. It prints the bytes.
#include "aclnnop/aclnn_mhc_post.h"
#include "aclnnop/aclnn_mhc_pre_sinkhorn.h"
#include "owners.hpp"

int main() try {
    constexpr int64_t tokens = 2, n = 4, width = 128, logits = n * n + 2 * n;
    Session session;
    Tensor x = sawtooth({tokens, n, width}, ACL_BF16, 5, 1.0f / 32);
    Tensor phi = sawtooth({logits, n * width}, ACL_FLOAT, 7, 1.0f / 1024);
    Tensor alpha = sawtooth({3}, ACL_FLOAT, 50, 1.0f / 64), bias = sawtooth({logits}, ACL_FLOAT, 29, 1.0f / 64);
    Tensor h_in({tokens, width}, ACL_BF16, 2), h_post({tokens, n}, ACL_FLOAT, 4), h_res({tokens, n * n}, ACL_FLOAT, 4);

    // Inference does not write the five backward-only outputs, but they must not be null.
    Tensor unused({0}, ACL_FLOAT, 4);
    run(session, aclnnMhcPreSinkhornGetWorkspaceSize, aclnnMhcPreSinkhorn, x, phi, alpha, bias, n, /* numIters */ 20,
        /* hcEps */ 1e-6, /* normEps */ 1e-6, /* needBackward */ false, h_in, h_post, h_res, unused, unused, unused,
        unused, unused);

    // Post takes the same memory as a matrix.
    const int64_t square[] = {tokens, n, n};
    Descriptor matrix(aclCreateTensor(square, 3, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, square, 3, h_res.memory.get()));
    Tensor out({tokens, n, width}, ACL_BF16, 2);
    run(session, aclnnMhcPostGetWorkspaceSize, aclnnMhcPost, x, matrix.get(), h_in, h_post, out);

    h_in.print("h_in");
    h_post.print("h_post");
    h_res.print("h_res");
    out.print("out");
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
