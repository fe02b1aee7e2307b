/* Mistakes that only C can make, and results that only C gets. Prints the line of each expectation that fails. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "acl/acl.h"
#include "aclnnop/aclnn_mhc_post.h"
#include "aclnnop/level2/aclnn_mhc_pre_sinkhorn.h"
#include "securec.h"

#define EXPECT(condition) ((condition) || printf("line %d: %s\n", __LINE__, message()))
#define SAYS(words) EXPECT(strstr(message(), words))

static const char* message(void) {
    const char* text = aclGetRecentErrMsg();
    return text ? text : "no message";
}

/* A thread's context lasts from call to call. */
static void keep_a_context(int32_t device) {
    int32_t found = -1;
    aclrtContext made = NULL, current = NULL;
    EXPECT(aclrtGetDevice(&found) == ACL_ERROR_RT_CONTEXT_NULL && found == -1);
    SAYS("has no context");
    EXPECT(aclrtCreateContext(&made, device) == ACL_ERROR_NONE && aclrtGetCurrentContext(&current) == ACL_SUCCESS);
    EXPECT(current == made && aclrtGetDevice(&found) == ACL_SUCCESS && found == device);
    EXPECT(aclrtDestroyContext(made) == ACL_SUCCESS);
}

/* Each is followed by a second element, which must stay. */
static void get_narrow_results(void) {
    uint32_t count[] = {0, 77};
    aclrtRunMode mode[] = {ACL_DEVICE, ACL_HOST};
    float ms[] = {-1, 77};
    aclrtEvent event = NULL;
    EXPECT(aclrtGetDeviceCount(count) == ACL_SUCCESS && count[0] == 8 && count[1] == 77);
    EXPECT(aclrtGetRunMode(mode) == ACL_SUCCESS && mode[0] == ACL_HOST && mode[1] == ACL_HOST);
    EXPECT(aclrtCreateEventWithFlag(&event, ACL_EVENT_TIME_LINE) == ACL_SUCCESS && !aclrtRecordEvent(event, NULL));
    EXPECT(aclrtEventElapsedTime(ms, event, event) == ACL_SUCCESS && ms[0] == 0 && ms[1] == 77);
    EXPECT(aclrtSynchronizeEventWithTimeout(event, -1) == ACL_SUCCESS && aclDataTypeSize(ACL_BF16) == 2);
    EXPECT(aclrtGetDeviceCount(event) == ACL_ERROR_INVALID_PARAM);
    SAYS("count must point to 4 bytes of memory");
}

static void copy_with_checks(void) {
    char text[] = "abcd";
    EXPECT(memcpy_s(text, 4, "xy", 2) == EOK && memset_s(text + 3, 1, 'z', 1) == EOK && !strcmp(text, "xycz"));
    EXPECT(memmove_s(text + 1, 3, text, 2) == EOK && memcpy_s(text, 0, "a", 1) == ERANGE && !strcmp(text, "xxyz"));
    EXPECT(memset_s(text, 2, '-', 3) == ERANGE_AND_RESET && !strcmp(text, "--yz"));
    EXPECT(memcpy_s(text + 3, 1, "ab", 2) == ERANGE_AND_RESET && !strcmp(text, "--y"));
    EXPECT(memcpy_s(text + 1, 3, text, 2) == EOVERLAP_AND_RESET && !strcmp(text, "-"));
    EXPECT(memcpy_s(NULL, 1, text, 1) == EINVAL && memcpy_s(text, 1, NULL, 1) == EINVAL_AND_RESET && !*text);
}

static void* work(void* device) {
    keep_a_context((intptr_t)device);
    for (int round = 0; round < 50; ++round) {
        void* memory = NULL;
        EXPECT(aclrtMalloc(&memory, 64, ACL_MEM_MALLOC_NORMAL_ONLY) == ACL_SUCCESS && aclrtFree(memory) == ACL_SUCCESS);
        EXPECT(!*aclGetRecentErrMsg());
        EXPECT(aclrtFree(memory) == ACL_ERROR_RT_PARAM_INVALID);
        SAYS("has been freed");
    }
    return NULL;
}

int main(void) {
    EXPECT(aclInit(NULL) == ACL_SUCCESS && aclrtSetDevice(3) == ACL_SUCCESS);
    printf("%s\n", aclrtGetSocName());
    get_narrow_results();
    copy_with_checks();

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
    EXPECT(!aclCreateIntArray((const int64_t*)x, 2));
    SAYS("value must point to 16 bytes of memory");

    int64_t* shape = NULL;
    uint64_t size = 0;
    EXPECT(aclGetViewShape(x, &shape, NULL) == ACLNN_ERR_PARAM_NULLPTR && !shape);
    EXPECT(aclGetViewShape(x, &shape, &size) == ACLNN_SUCCESS && size == 3 && !memcmp(shape, dims, sizeof dims));
    free(shape);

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
    for (intptr_t i = 0; i < 4; ++i) pthread_create(&threads[i], NULL, work, (void*)i);
    for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL);

    EXPECT(aclFinalize() == ACL_SUCCESS && aclDestroyTensor(x) == ACLNN_SUCCESS && aclrtFree(memory) == ACL_SUCCESS);
    return 0;
}
