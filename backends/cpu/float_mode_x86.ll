; A thread's floating-point mode on x86-64 is its MXCSR: rounding, flush-to-zero and denormals-are-zero.

define internal i64 @get_float_mode() {
  %at = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %at)
  %word = load i32, ptr %at
  %mode = zext i32 %word to i64
  ret i64 %mode
}

define internal void @set_float_mode(i64 %mode) {
  %at = alloca i32
  %word = trunc i64 %mode to i32
  store i32 %word, ptr %at
  call void @llvm.x86.sse.ldmxcsr(ptr %at)
  ret void
}

declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
