/* The fixed half of libascendcl.so. The generated half defines PYTHON, LIBPYTHON and STARTUP before this, and the
 * functions after it. Each of those only hands its arguments to Python, where all checks and state are. */

#include <Python.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

enum { TEXT_BYTES = 8192, RUNTIME_ERROR = 361001 };

static pthread_once_t started = PTHREAD_ONCE_INIT;
static PyObject* call_from_c;
static const char* const BROKEN = "uncann: no running Python could import uncann; run `uncann sdk` again";

/* Unless the program is Python itself. It is never finalised: programs free their tensors after aclFinalize. */
static void start_python(void) {
    if (Py_IsInitialized()) return;
    dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL); /* for extension modules, should this library be loaded locally */

    /* Isolated: the program's locale, signals and streams stay its own, and no other Python's variables apply. */
    PyPreConfig early;
    PyPreConfig_InitIsolatedConfig(&early);
    early.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&early);
    PyConfig config;
    PyConfig_InitIsolatedConfig(&config);
    if (!PyStatus_Exception(status)) status = PyConfig_SetBytesString(&config, &config.executable, PYTHON);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) {
        fprintf(stderr, "%s (%s: %s)\n", BROKEN, PYTHON, status.err_msg ? status.err_msg : "exited");
        return;
    }
    PyRun_SimpleString(STARTUP);
    PyEval_SaveThread();
}

/* With nothing to say, the vendor gives a null pointer. A program that does not check for one meets it under --strict. */
static const char* or_null_if_strict(const char* text) {
    const char* strict = getenv("UNCANN_STRICT");
    return !*text && strict && *strict == '1' ? NULL : text;
}

/* Returns the function's status or handle, or `failure`. A function that returns text fills `text`. */
static unsigned long long forward(unsigned long long failure, char* text, const char* format, ...) {
    pthread_once(&started, start_python);
    if (text) snprintf(text, TEXT_BYTES, "%s", BROKEN);
    if (!Py_IsInitialized()) return failure;

    PyGILState_STATE state = PyGILState_Ensure();
    if (!call_from_c) {
        PyObject* module = PyImport_ImportModule("uncann.ascend.aclnn.entries");
        if (module) call_from_c = PyObject_GetAttrString(module, "call_from_c");
        Py_XDECREF(module);
    }
    va_list values;
    va_start(values, format);
    PyObject* arguments = call_from_c ? Py_VaBuildValue(format, values) : NULL;
    va_end(values);
    PyObject* result = arguments ? PyObject_CallObject(call_from_c, arguments) : NULL;

    unsigned long long number = failure;
    if (!result) PyErr_WriteUnraisable(NULL);
    else if (text) snprintf(text, TEXT_BYTES, "%s", PyBytes_AsString(result));
    else number = PyLong_AsUnsignedLongLong(result);
    Py_XDECREF(arguments);
    Py_XDECREF(result);
    PyGILState_Release(state);
    return number;
}
