/* Mistakes that only C can make. Prints the line of each expectation that fails. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "acl/acl.h"
#include "aclnnop/aclnn_mhc_post.h"
#include "aclnnop/aclnn_mhc_pre_sinkhorn.h"

#define EXPECT(condition) ((condition) || printf("line %d: %s\n", __LINE__, aclGetRecentErrMsg()))
#define SAYS(words) EXPECT(strstr(aclGetRecentErrMsg(), words))

static void* work(void* unused) {
    for (int round = 0; round < 50; ++round) {
        void* memory = NULL;
        EXPECT(aclrtMalloc(&memory, 64, ACL_MEM_MALLOC_NORMAL_ONLY) == ACL_SUCCESS && aclrtFree(memory) == ACL_SUCCESS);
        EXPECT(!*aclGetRecentErrMsg());
        EXPECT(aclrtFree(memory) == ACL_ERROR_RT_PARAM_INVALID);
        SAYS("has been freed");
    }
    return unused;
}

int main(void) {
    EXPECT(aclInit(NULL) == ACL_SUCCESS && aclrtSetDevice(3) == ACL_SUCCESS);
    printf("%s\n", aclrtGetSocName());

    const int64_t dims[] = {2, 4, 128}, negative[] = {-1};
    void* memory = NULL;
    EXPECT(aclrtMalloc(NULL, 64, ACL_MEM_MALLOC_HUGE_FIRST) == ACL_ERROR_INVALID_PARAM);
    EXPECT(aclrtMalloc(&memory, (size_t)-1, ACL_MEM_MALLOC_HUGE_FIRST) == ACL_ERROR_BAD_ALLOC && !memory);
    EXPECT(aclrtMalloc(&memory, 2048, ACL_MEM_MALLOC_HUGE_FIRST) == ACL_SUCCESS);
    EXPECT(!aclCreateTensor(dims, (uint64_t)-1, ACL_BF16, NULL, 0, ACL_FORMAT_ND, dims, 3, memory));
    SAYS("viewDimsNum must be at most 8");
    EXPECT(!aclCreateTensor(NULL, 3, ACL_BF16, NULL, 0, ACL_FORMAT_ND, dims, 3, memory));
    EXPECT(!aclCreateTensor(negative, 1, ACL_BF16, NULL, 0, ACL_FORMAT_ND, NULL, 0, memory));
    aclTensor* x = aclCreateTensor(dims, 3, ACL_BF16, NULL, 0, ACL_FORMAT_ND, dims, 3, memory);

    uint64_t size = 0;
    aclOpExecutor* executor = NULL;
    EXPECT(aclnnMhcPostGetWorkspaceSize(x, x, x, x, x, NULL, &executor) == ACLNN_ERR_PARAM_NULLPTR);
    SAYS("workspaceSize must");
    EXPECT(aclnnMhcPostGetWorkspaceSize(x, x, x, x, x, &size, NULL) == ACLNN_ERR_PARAM_NULLPTR);
    EXPECT(aclnnMhcPostGetWorkspaceSize(x, x, x, x, memory, &size, &executor) == ACLNN_ERR_PARAM_INVALID);
    EXPECT(aclnnMhcPreSinkhornGetWorkspaceSize(x, x, x, x, 4, 20, 1e-6, 1e-6, false, x, x, x, NULL, NULL, NULL, NULL, NULL,
                                               &size, &executor) == ACLNN_ERR_PARAM_NULLPTR);
    SAYS("empty ones will do");
    EXPECT(aclnnMhcPost(NULL, 0, executor, NULL) == ACLNN_ERR_PARAM_NULLPTR);

    pthread_t threads[4];
    for (int i = 0; i < 4; ++i) pthread_create(&threads[i], NULL, work, NULL);
    for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);

    EXPECT(aclFinalize() == ACL_SUCCESS && aclDestroyTensor(x) == ACLNN_SUCCESS && aclrtFree(memory) == ACL_SUCCESS);
    return 0;
}
