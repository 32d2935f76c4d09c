// Allocates a tensor, and catches the C++ exception that torch throws when memory runs out.
//
// The stable ABI would catch it too, but prints a long trace. C has no `catch`, and a C++ compiler is more than
// pycudnn asks of its users. So one frame gets a personality routine, the function that an unwinder asks about it.
#include <setjmp.h>
#include <unwind.h>

#include "torch.h"

static _Thread_local jmp_buf *landing;

__attribute__((used)) static _Unwind_Reason_Code catch_all(int version, _Unwind_Action actions,
                                                           _Unwind_Exception_Class kind,
                                                           struct _Unwind_Exception *exception,
                                                           struct _Unwind_Context *context) {
    (void)version, (void)kind, (void)context;
    if (actions & _UA_FORCE_UNWIND) return _URC_CONTINUE_UNWIND;
    if (actions & _UA_SEARCH_PHASE) return _URC_HANDLER_FOUND;
    torch.begin_catch(exception);
    torch.end_catch();
    longjmp(*landing, 1);
}

// A sanitizer would give this frame a personality routine of its own.
__attribute__((noinline, no_sanitize("address", "undefined"))) static Object empty(const Form *form, uint32_t device) {
    __asm__(".cfi_personality 0x1b, catch_all");  // The number asks for a 32-bit relative address.
    const size_t axes = (size_t)form->axes;
    return torch.empty_strided((Integers){form->sizes, axes}, (Integers){form->strides, axes}, (int8_t)form->dtype, device)
        .implementations[0];
}

bool allocate(const Form *form, int64_t device, Tensor *tensor) {
    enum { CUDA = 1, IS_GIVEN = 1 << 16 };
    jmp_buf here, *const outer = landing;
    landing = &here;
    if (setjmp(here)) return landing = outer, false;
    const Object implementation = empty(form, device < 0 ? 0 : CUDA | (uint32_t)device << 8 | IS_GIVEN);
    landing = outer;
    *tensor = handle_of(implementation);
    return true;
}
