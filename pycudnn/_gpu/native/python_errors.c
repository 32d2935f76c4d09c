// Carries a Python exception past torch's stable ABI, which would print it and give only a status.
//
// A `try` in Python is not enough: Ctrl-C is raised as a function begins, before its first statement.
#include "torch.h"

// These are from Python's stable ABI, which the interpreter exports.
typedef struct {
    const char *name;
    Object (*function)(Object self, Object arguments);
    int flags;
    const char *doc;
} PyMethodDef;
enum { METH_VARARGS = 1 };
Object PyCFunction_NewEx(PyMethodDef *, Object self, Object module);
Object PyObject_CallObject(Object callable, Object arguments);
Object PySequence_GetItem(Object sequence, ptrdiff_t index);
Object PyTuple_GetItem(Object tuple, ptrdiff_t index);
void PyErr_Fetch(Object *type, Object *value, Object *traceback);
void PyErr_Restore(Object type, Object value, Object traceback);

static _Thread_local struct {
    Object type, value, traceback;
    bool is_pending;
} saved;

static Object call_and_save_error(Object self, Object arguments) {
    const Object result = PyObject_CallObject(PyTuple_GetItem(self, 0), arguments);
    if (result) return result;
    PyErr_Fetch(&saved.type, &saved.value, &saved.traceback);
    saved.is_pending = true;
    return PySequence_GetItem(self, 1);
}

static Object restore_error(Object self, Object arguments) {
    (void)self, (void)arguments;
    PyErr_Restore(saved.type, saved.value, saved.traceback);
    saved.type = saved.value = saved.traceback = NULL;
    return NULL;
}

// Takes a pair of a function and a default. Returns a function that saves the other's exception and gives the default.
EXPORT Object pycudnn_saving_errors(Object pair) {
    static PyMethodDef method = {"call_and_save_error", call_and_save_error, METH_VARARGS, NULL};
    return PyCFunction_NewEx(&method, pair, NULL);
}

// Returns a function that raises the saved exception. It takes any arguments.
EXPORT Object pycudnn_error_raiser(void) {
    static PyMethodDef method = {"restore_error", restore_error, METH_VARARGS, NULL};
    return PyCFunction_NewEx(&method, NULL, NULL);
}

// The C++ function behind dim() calls Python, and throws Python's exception in the form that torch passes on.
void throw_saved_error(void) {
    if (!saved.is_pending) return;
    saved.is_pending = false;
    torch.ask_python_for_dim(torch.raising_tensor);
}
