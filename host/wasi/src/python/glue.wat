;; The side module that makes a component of libpython: it implements glue.wit over the C API.
;;
;; It gives the boot source `sys._exchange(tag, payload)`, `sys._set_cwd(path)` and `sys._immortalize(object)`, and
;; expects `sys._serve()` back.
(module
  (@dylink.0 (mem-info (memory 256 3) (table 3 0)))
  (import "env" "memory" (memory 1))
  (import "env" "__indirect_function_table" (table 3 funcref))
  (import "env" "__memory_base" (global $data i32))
  (import "env" "__table_base" (global $functions i32))
  (import "GOT.mem" "__wasilibc_cwd" (global $cwd (mut i32)))
  (import "env" "__initialize_libraries" (func $initialize_libraries))
  (import "env" "malloc" (func $malloc (param i32) (result i32)))
  (import "env" "realloc" (func $realloc (param i32 i32) (result i32)))
  (import "env" "free" (func $free (param i32)))
  (import "env" "__real_write" (func $write_some (param i32 i32 i32) (result i32)))
  (import "env" "strdup" (func $strdup (param i32) (result i32)))
  (import "env" "__wasilibc_reset_preopens" (func $reset_preopens))
  (import "env" "Py_InitializeEx" (func $initialize (param i32)))
  (import "env" "Py_GetConstant" (func $constant (param i32) (result i32)))
  (import "env" "PyArg_ParseTuple" (func $parse (param i32 i32 i32) (result i32)))
  (import "env" "PyBytes_AsString" (func $bytes_text (param i32) (result i32)))
  (import "env" "PyBytes_FromStringAndSize" (func $new_bytes (param i32 i32) (result i32)))
  (import "env" "PyCMethod_New" (func $new_function (param i32 i32 i32 i32) (result i32)))
  (import "env" "PyErr_Print" (func $print_error))
  (import "env" "PyObject_CallNoArgs" (func $call (param i32) (result i32)))
  (import "env" "PyRun_SimpleStringFlags" (func $run (param i32 i32) (result i32)))
  (import "env" "PySys_GetObject" (func $sys_get (param i32) (result i32)))
  (import "env" "PySys_SetObject" (func $sys_set (param i32 i32) (result i32)))
  (import "handler:python/host" "exchange" (func $host_exchange (param i32 i32 i32 i32 i32)))

  ;; Offsets from $data. Texts at 0, 16, 32, 48, 56, 144 and 192; a PyMethodDef at 64, 80 and 208; at 96 the four
  ;; pointers that PyArg_ParseTuple writes through, to 112; and the host's answer at 128.
  (data (global.get $data) "_exchange\00......" "_set_cwd\00......." "_serve\00........." "s#y#\00..." "source")
  (data (i32.add (global.get $data) (i32.const 144)) "wasi does not support native modules\00")
  (data (i32.add (global.get $data) (i32.const 192)) "_immortalize\00")
  (elem (global.get $functions) func $exchange $set_cwd $immortalize)

  (func $at (param $offset i32) (result i32) (i32.add (global.get $data) (local.get $offset)))

  ;; What the libraries import and none of them defines.
  (func (export "dlopen") (param i32 i32) (result i32) (i32.const 0))
  (func (export "dlsym") (param i32 i32) (result i32) (i32.const 0))
  (func (export "dlerror") (result i32) (call $at (i32.const 144)))
  (func (export "__main_argc_argv") (param i32 i32) (result i32) unreachable)

  ;; libc's own writes 64 KiB at most, where Linux writes a file whole, and much code ignores the count.
  (func (export "write") (param $descriptor i32) (param $bytes i32) (param $length i32) (result i32)
    (local $done i32) (local $count i32)
    (loop $more
      (local.set $count (call $write_some (local.get $descriptor)
        (i32.add (local.get $bytes) (local.get $done)) (i32.sub (local.get $length) (local.get $done))))
      (if (i32.le_s (local.get $count) (i32.const 0))
        (then (return (select (local.get $done) (local.get $count) (local.get $done)))))
      (local.set $done (i32.add (local.get $done) (local.get $count)))
      (br_if $more (i32.lt_u (local.get $done) (local.get $length))))
    (local.get $done))

  ;; An empty list still needs an address.
  (func (export "cabi_realloc") (param $old i32) (param i32 i32) (param $size i32) (result i32)
    (local $new i32)
    (local.set $new (call $realloc (local.get $old) (i32.or (local.get $size) (i32.const 1))))
    (if (i32.eqz (local.get $new)) (then unreachable))
    (local.get $new))

  (func $exchange (param i32) (param $arguments i32) (result i32)
    (if (i32.eqz (call $parse (local.get $arguments) (call $at (i32.const 48)) (call $at (i32.const 96))))
      (then (return (i32.const 0))))
    (call $host_exchange
      (i32.load offset=112 (global.get $data)) (i32.load offset=116 (global.get $data))
      (i32.load offset=120 (global.get $data)) (i32.load offset=124 (global.get $data))
      (call $at (i32.const 128)))
    (call $new_bytes (i32.load offset=128 (global.get $data)) (i32.load offset=132 (global.get $data)))
    (call $free (i32.load offset=128 (global.get $data))))

  ;; Unlike chdir this does not look at the folder, which is only made once the handler uses it.
  (func $set_cwd (param i32) (param $path i32) (result i32)
    (local.set $path (call $bytes_text (local.get $path)))
    (if (i32.eqz (local.get $path)) (then (return (i32.const 0))))
    (global.get $cwd)
    (i32.store (call $strdup (local.get $path)))
    (call $constant (i32.const 0 (; None ;))))

  ;; An object starts with its reference count, which a 32-bit CPython leaves alone from 2^30 on. False if it was there.
  (func $immortalize (param i32) (param $object i32) (result i32)
    (if (i32.ge_u (i32.load (local.get $object)) (i32.const 0x40000000))
      (then (return (call $constant (i32.const 1 (; False ;))))))
    (i32.store (local.get $object) (i32.const 0x50000000))
    (call $constant (i32.const 2 (; True ;))))

  ;; Left open, the gaps in the heap would spread a call's allocations over hundreds of pages, each to be copied and
  ;; restored. With them taken up, it allocates from one stretch at the end, which a short call need not grow.
  (func $fill_heap_gaps
    (local $pages i32)
    (local.set $pages (memory.size))
    (loop $until_it_grows
      (drop (call $malloc (i32.const 1)))
      (br_if $until_it_grows (i32.eq (memory.size) (local.get $pages))))
    (call $free (call $malloc (i32.const 0xc0000))))

  (func $define (param $name i32) (param $method i32) (param $function i32) (param $flags i32)
    (i32.store offset=0 (local.get $method) (local.get $name))
    (i32.store offset=4 (local.get $method) (i32.add (global.get $functions) (local.get $function)))
    (i32.store offset=8 (local.get $method) (local.get $flags))
    (drop (call $sys_set
      (local.get $name)
      (call $new_function (local.get $method) (i32.const 0) (i32.const 0) (i32.const 0)))))

  (func (export "boot") (result i32)
    (call $initialize_libraries)
    (i32.store offset=96 (global.get $data) (call $at (i32.const 112)))
    (i32.store offset=100 (global.get $data) (call $at (i32.const 116)))
    (i32.store offset=104 (global.get $data) (call $at (i32.const 120)))
    (i32.store offset=108 (global.get $data) (call $at (i32.const 124)))
    (call $initialize (i32.const 0))
    (call $define (call $at (i32.const 0)) (call $at (i32.const 64)) (i32.const 0) (i32.const 1 (; METH_VARARGS ;)))
    (call $define (call $at (i32.const 16)) (call $at (i32.const 80)) (i32.const 1) (i32.const 8 (; METH_O ;)))
    (call $define (call $at (i32.const 192)) (call $at (i32.const 208)) (i32.const 2) (i32.const 8 (; METH_O ;)))
    (call $host_exchange (call $at (i32.const 56)) (i32.const 6) (i32.const 0) (i32.const 0) (call $at (i32.const 128)))
    (i32.eqz (call $run (i32.load offset=128 (global.get $data)) (i32.const 0)))
    ;; The handles in libc's tables belong to the instance that booted.
    (call $reset_preopens)
    (call $fill_heap_gaps))

  (func (export "serve")
    (if (i32.eqz (call $call (call $sys_get (call $at (i32.const 32))))) (then (call $print_error)))
    unreachable))
