/*
 * Stands in for libgcc_s.so.1 while zig links the library that `ferroce run` preloads. It is not shipped.
 *
 * zig would otherwise link in LLVM's unwinder. But glibc cancels a thread with GCC's, and a program crashes when the
 * one reads the other's state.
 */
void _Unwind_Backtrace(void) {}
void _Unwind_DeleteException(void) {}
void _Unwind_FindEnclosingFunction(void) {}
void _Unwind_GetCFA(void) {}
void _Unwind_GetDataRelBase(void) {}
void _Unwind_GetIP(void) {}
void _Unwind_GetIPInfo(void) {}
void _Unwind_GetLanguageSpecificData(void) {}
void _Unwind_GetRegionStart(void) {}
void _Unwind_GetTextRelBase(void) {}
void _Unwind_RaiseException(void) {}
void _Unwind_Resume(void) {}
void _Unwind_SetGR(void) {}
void _Unwind_SetIP(void) {}
