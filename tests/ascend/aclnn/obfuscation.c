/* Prints the permutation of 8 channels, for model key 7, rank 1 and the coefficient 0.5. */

#include <assert.h>
#include <stdio.h>

#include "acl/acl.h"
#include "aclnnop/aclnn_obfuscation_calculate_v2.h"
#include "aclnnop/aclnn_obfuscation_setup_v2.h"

static aclTensor* vector(int64_t length, aclDataType type, void** data) {
    assert(!aclrtMalloc(data, 64, ACL_MEM_MALLOC_HUGE_FIRST));
    return aclCreateTensor(&length, 1, type, NULL, 0, ACL_FORMAT_ND, &length, 1, *data);
}

int main(void) {
    int8_t values[8] = {0, 1, 2, 3, 4, 5, 6, 7};
    int32_t number;
    uint64_t size;
    aclOpExecutor* executor;
    void *fd_data, *x_data;
    assert(!aclInit(NULL) && !aclrtSetDevice(0));
    aclTensor *fd = vector(1, ACL_INT32, &fd_data), *x = vector(8, ACL_INT8, &x_data);
    assert(!aclrtMemcpy(x_data, 8, values, 8, ACL_MEMCPY_HOST_TO_DEVICE));

    assert(!aclnnObfuscationSetupV2GetWorkspaceSize(0, ACL_INT8, 8, 1, 7, 0, 1, 4, 0.5f, fd, &size, &executor));
    assert(!aclnnObfuscationSetupV2(NULL, size, executor, NULL));
    assert(!aclrtMemcpy(&number, 4, fd_data, 4, ACL_MEMCPY_DEVICE_TO_HOST));
    assert(!aclnnObfuscationCalculateV2GetWorkspaceSize(number, x, 8, 1, 0.5f, x, &size, &executor));
    assert(!aclnnObfuscationCalculateV2(NULL, size, executor, NULL));
    assert(!aclnnObfuscationSetupV2GetWorkspaceSize(number, 0, 0, 0, 0, 0, 16, 0, 0, fd, &size, &executor));
    assert(!aclnnObfuscationSetupV2(NULL, size, executor, NULL));

    assert(!aclrtMemcpy(values, 8, x_data, 8, ACL_MEMCPY_DEVICE_TO_HOST));
    for (int i = 0; i < 8; i++) printf("%d ", values[i]);
    return aclFinalize();
}
