; The function that Python calls to run a Plan. `binding.py` writes the plan as records of 64-bit words.

%plan = type { i64, ptr, i64, i64, i64 }        ; arrays, ndarray's type, workspace bytes, releases the GIL, words of steps
%slot = type { ptr, i64, i64 }                  ; dtype, flags, rank; the extents follow
%launch = type { ptr, i64, i64, i64, i64, i64 } ; kernel, tasks, threads, scratch offset and stride, arguments
%argument = type { i64, i64 }                   ; index of a base address, and the offset to add to it
%copy = type { i64, i64, %argument, i64, %argument, i64 } ; 1, bytes, then the source and the target, each with its step
%block = type { i64, i64, %argument, i64, i64 } ; 2, most iterations, flag, its value to stop at or else 2, words of steps
%clock = type { i64, i64, ptr, i64 }            ; 3, which clock, a total, and the factor to add the time to it with

; The start of NumPy's array object, which is part of its stable ABI.
%ndarray = type { [$object_head x i8], ptr, i32, ptr, ptr, ptr, ptr, i32 }
; Likewise for a dtype. The last word has its kind, letter, byte order and number; an unpickled dtype is a new object.
%dtype.object = type { [$object_head x i8], ptr, i64 }

; Returns the record after %slot if the array fits it, else null.
define internal ptr @fit(ptr %array, ptr %slot, ptr %ndarray) {
entry:
  %type.at = getelementptr i8, ptr %array, i64 $type_offset
  %type = load ptr, ptr %type.at
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %fields, label %misfit
fields:
  %wanted = load %slot, ptr %slot
  %wanted.dtype = extractvalue %slot %wanted, 0
  %wanted.flags = extractvalue %slot %wanted, 1
  %wanted.rank = extractvalue %slot %wanted, 2
  %wanted.shape = getelementptr %slot, ptr %slot, i64 1
  %rank.at = getelementptr %ndarray, ptr %array, i64 0, i32 2
  %shape.at = getelementptr %ndarray, ptr %array, i64 0, i32 3
  %dtype.at = getelementptr %ndarray, ptr %array, i64 0, i32 6
  %flags.at = getelementptr %ndarray, ptr %array, i64 0, i32 7
  %rank.int = load i32, ptr %rank.at
  %shape = load ptr, ptr %shape.at
  %dtype = load ptr, ptr %dtype.at
  %flags.int = load i32, ptr %flags.at
  %rank = zext i32 %rank.int to i64
  %flags = zext i32 %flags.int to i64
  %held = and i64 %flags, %wanted.flags
  %kind.at = getelementptr %dtype.object, ptr %dtype, i64 0, i32 2
  %wanted.kind.at = getelementptr %dtype.object, ptr %wanted.dtype, i64 0, i32 2
  %kind = load i64, ptr %kind.at
  %wanted.kind = load i64, ptr %wanted.kind.at
  %dtype.fits = icmp eq i64 %kind, %wanted.kind
  %flags.fit = icmp eq i64 %held, %wanted.flags
  %rank.fits = icmp eq i64 %rank, %wanted.rank
  %both = and i1 %dtype.fits, %flags.fit
  %all = and i1 %both, %rank.fits
  br i1 %all, label %axes, label %misfit
axes:
  %axis = phi i64 [ 0, %fields ], [ %next, %extent ]
  %record = getelementptr i64, ptr %wanted.shape, i64 %axis
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %extent, label %fits
extent:
  %length.at = getelementptr i64, ptr %shape, i64 %axis
  %length = load i64, ptr %length.at
  %wanted.length = load i64, ptr %record
  %length.fits = icmp eq i64 %length, %wanted.length
  %next = add i64 %axis, 1
  br i1 %length.fits, label %axes, label %misfit
fits:
  ret ptr %record
misfit:
  ret ptr null
}

; Runs one launch and returns the record after it.
define internal ptr @launch(ptr %record, ptr %bases, ptr %workspace) {
entry:
  %launch = load %launch, ptr %record
  %kernel = extractvalue %launch %launch, 0
  %tasks = extractvalue %launch %launch, 1
  %threads = extractvalue %launch %launch, 2
  %offset = extractvalue %launch %launch, 3
  %stride = extractvalue %launch %launch, 4
  %count = extractvalue %launch %launch, 5
  %recipes = getelementptr %launch, ptr %record, i64 1
  %arguments = alloca i64, i64 %count
  br label %fill
fill:
  %position = phi i64 [ 0, %entry ], [ %next, %argument ]
  %recipe.at = getelementptr %argument, ptr %recipes, i64 %position
  %more = icmp ult i64 %position, %count
  br i1 %more, label %argument, label %run
argument:
  %recipe = load %argument, ptr %recipe.at
  %which = extractvalue %argument %recipe, 0
  %addend = extractvalue %argument %recipe, 1
  %base.at = getelementptr i64, ptr %bases, i64 %which
  %base = load i64, ptr %base.at
  %value = add i64 %base, %addend
  %value.at = getelementptr i64, ptr %arguments, i64 %position
  store i64 %value, ptr %value.at
  %next = add i64 %position, 1
  br label %fill
run:
  %scratch = getelementptr i8, ptr %workspace, i64 %offset
  %job.0 = insertvalue %job poison, ptr %kernel, 0
  %job.1 = insertvalue %job %job.0, ptr %arguments, 1
  %job.2 = insertvalue %job %job.1, i64 %tasks, 2
  %job.3 = insertvalue %job %job.2, i64 %threads, 3
  %job.4 = insertvalue %job %job.3, ptr %scratch, 4
  %job = insertvalue %job %job.4, i64 %stride, 5
  call void @run_tasks(%job %job)
  ret ptr %recipe.at
}

define internal ptr @address(%argument %recipe, ptr %bases, i64 %step, i64 %iteration) {
  %which = extractvalue %argument %recipe, 0
  %addend = extractvalue %argument %recipe, 1
  %base.at = getelementptr ptr, ptr %bases, i64 %which
  %base = load ptr, ptr %base.at
  %moved = mul i64 %step, %iteration
  %offset = add i64 %addend, %moved
  %address = getelementptr i8, ptr %base, i64 %offset
  ret ptr %address
}

define internal ptr @copy(ptr %record, ptr %bases, i64 %iteration) {
  %copy = load %copy, ptr %record
  %bytes = extractvalue %copy %copy, 1
  %source = extractvalue %copy %copy, 2
  %source.step = extractvalue %copy %copy, 3
  %target = extractvalue %copy %copy, 4
  %target.step = extractvalue %copy %copy, 5
  %from = call ptr @address(%argument %source, ptr %bases, i64 %source.step, i64 %iteration)
  %to = call ptr @address(%argument %target, ptr %bases, i64 %target.step, i64 %iteration)
  call ptr @memcpy(ptr %to, ptr %from, i64 %bytes)
  %following = getelementptr %copy, ptr %record, i64 1
  ret ptr %following
}

define internal ptr @repeat(ptr %record, ptr %bases, ptr %workspace) {
entry:
  %block = load %block, ptr %record
  %most = extractvalue %block %block, 1
  %flag = extractvalue %block %block, 2
  %stop = extractvalue %block %block, 3
  %words = extractvalue %block %block, 4
  %steps = getelementptr %block, ptr %record, i64 1
  %flag.at = call ptr @address(%argument %flag, ptr %bases, i64 0, i64 0)
  %has.flag = icmp ne i64 %stop, 2
  br label %count
count:
  %iteration = phi i64 [ 0, %entry ], [ %next, %body ]
  %more = icmp slt i64 %iteration, %most
  br i1 %more, label %choose, label %done
choose:
  br i1 %has.flag, label %test, label %body
test:
  %byte = load i8, ptr %flag.at
  %truth = icmp ne i8 %byte, 0
  %value = zext i1 %truth to i64
  %stops = icmp eq i64 %value, %stop
  br i1 %stops, label %done, label %body
body:
  call void @run_steps(ptr %steps, i64 %words, ptr %bases, ptr %workspace, i64 %iteration)
  %next = add i64 %iteration, 1
  br label %count
done:
  %following = getelementptr i64, ptr %steps, i64 %words
  ret ptr %following
}

define internal ptr @clock(ptr %record) {
  %clock = load %clock, ptr %record
  %which = extractvalue %clock %clock, 1
  %total.at = extractvalue %clock %clock, 2
  %factor = extractvalue %clock %clock, 3
  %id = trunc i64 %which to i32
  %now.at = alloca { i64, i64 }
  call i32 @clock_gettime(i32 %id, ptr %now.at)
  %now = load { i64, i64 }, ptr %now.at
  %seconds = extractvalue { i64, i64 } %now, 0
  %fraction = extractvalue { i64, i64 } %now, 1
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  %term = mul i64 %nanoseconds, %factor
  %before = load i64, ptr %total.at
  %after = add i64 %before, %term
  store i64 %after, ptr %total.at
  %following = getelementptr %clock, ptr %record, i64 1
  ret ptr %following
}

; A step's first word tells its kind: a launch has its kernel's address there.
define internal void @run_steps(ptr %first, i64 %words, ptr %bases, ptr %workspace, i64 %iteration) {
entry:
  %end = getelementptr i64, ptr %first, i64 %words
  br label %next
next:
  %record = phi ptr [ %first, %entry ], [ %launched, %launch ], [ %copied, %copy ], [ %repeated, %block ], [ %timed, %clock ]
  %pending = icmp ult ptr %record, %end
  br i1 %pending, label %step, label %done
step:
  %kind = load i64, ptr %record
  switch i64 %kind, label %launch [ i64 1, label %copy  i64 2, label %block  i64 3, label %clock ]
launch:
  %launched = call ptr @launch(ptr %record, ptr %bases, ptr %workspace)
  br label %next
copy:
  %copied = call ptr @copy(ptr %record, ptr %bases, i64 %iteration)
  br label %next
block:
  %repeated = call ptr @repeat(ptr %record, ptr %bases, ptr %workspace)
  br label %next
clock:
  %timed = call ptr @clock(ptr %record)
  br label %next
done:
  ret void
}

; A METH_FASTCALL function. %self is a tuple of the plan's bytes and what they point to.
define ptr @call_plan(ptr %self, ptr %arrays, i64 %given) {
entry:
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %words = call ptr @PyBytes_AsString(ptr %bytes)
  %plan = load %plan, ptr %words
  %count = extractvalue %plan %plan, 0
  %ndarray = extractvalue %plan %plan, 1
  %workspace.bytes = extractvalue %plan %plan, 2
  %is.long = extractvalue %plan %plan, 3
  %step.words = extractvalue %plan %plan, 4
  %slots = getelementptr %plan, ptr %words, i64 1
  ; The bases are each array's data, then the workspace, then zero.
  %base.count = add i64 %count, 2
  %bases = alloca ptr, i64 %base.count
  %counted = icmp eq i64 %given, %count
  br i1 %counted, label %check, label %refuse
check:
  %position = phi i64 [ 0, %entry ], [ %next, %accept ]
  %slot = phi ptr [ %slots, %entry ], [ %after, %accept ]
  %base.at = getelementptr ptr, ptr %bases, i64 %position
  %more = icmp ult i64 %position, %count
  br i1 %more, label %examine, label %prepare
examine:
  %array.at = getelementptr ptr, ptr %arrays, i64 %position
  %array = load ptr, ptr %array.at
  %after = call ptr @fit(ptr %array, ptr %slot, ptr %ndarray)
  %misfit = icmp eq ptr %after, null
  br i1 %misfit, label %refuse, label %accept
accept:
  %data.at = getelementptr %ndarray, ptr %array, i64 0, i32 1
  %data = load ptr, ptr %data.at
  store ptr %data, ptr %base.at
  %next = add i64 %position, 1
  br label %check
prepare:
  %zero.at = getelementptr ptr, ptr %base.at, i64 1
  store ptr null, ptr %base.at
  store ptr null, ptr %zero.at
  %needs.memory = icmp ne i64 %workspace.bytes, 0
  br i1 %needs.memory, label %allocate, label %start
allocate:
  %error = call i32 @posix_memalign(ptr %base.at, i64 64, i64 %workspace.bytes)
  %allocated = icmp eq i32 %error, 0
  br i1 %allocated, label %start, label %exhausted
start:
  %workspace = load ptr, ptr %base.at
  %long = icmp ne i64 %is.long, 0
  br i1 %long, label %unlock, label %run
unlock:
  %saved = call ptr @PyEval_SaveThread()
  br label %run
run:
  %state = phi ptr [ null, %start ], [ %saved, %unlock ]
  call void @run_steps(ptr %slot, i64 %step.words, ptr %bases, ptr %workspace, i64 0)
  call void @free(ptr %workspace)
  br i1 %long, label %relock, label %succeed
relock:
  call void @PyEval_RestoreThread(ptr %state)
  br label %succeed
succeed:
  %true = call ptr @PyBool_FromLong(i64 1)
  ret ptr %true
refuse:
  %false = call ptr @PyBool_FromLong(i64 0)
  ret ptr %false
exhausted:
  %raised = call ptr @PyErr_NoMemory()
  ret ptr %raised
}

declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @clock_gettime(i32, ptr)
declare void @free(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyErr_NoMemory()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
