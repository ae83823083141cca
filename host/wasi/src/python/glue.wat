;; The side module that makes a component of libpython: it implements glue.wit over the C API.
;;
;; It gives the boot source `sys._exchange(tag, payload)` and `sys._set_cwd(path)`, and expects `sys._serve()` back.
(module
  (@dylink.0 (mem-info (memory 256 3) (table 2 0)))
  (import "env" "memory" (memory 1))
  (import "env" "__indirect_function_table" (table 2 funcref))
  (import "env" "__memory_base" (global $data i32))
  (import "env" "__table_base" (global $functions i32))
  (import "GOT.mem" "__wasilibc_cwd" (global $cwd (mut i32)))
  (import "env" "__initialize_libraries" (func $initialize_libraries))
  (import "env" "realloc" (func $realloc (param i32 i32) (result i32)))
  (import "env" "free" (func $free (param i32)))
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

  ;; Offsets from $data. Texts at 0, 16, 32, 48, 56 and 144; a PyMethodDef at 64 and at 80; at 96 the four pointers that
  ;; PyArg_ParseTuple writes through, to 112; and the host's answer at 128.
  (data (global.get $data) "_exchange\00......" "_set_cwd\00......." "_serve\00........." "s#y#\00..." "source")
  (data (i32.add (global.get $data) (i32.const 144)) "wasi does not support native modules\00")
  (elem (global.get $functions) func $exchange $set_cwd)

  (func $at (param $offset i32) (result i32) (i32.add (global.get $data) (local.get $offset)))

  ;; What the libraries import and none of them defines.
  (func (export "dlopen") (param i32 i32) (result i32) (i32.const 0))
  (func (export "dlsym") (param i32 i32) (result i32) (i32.const 0))
  (func (export "dlerror") (result i32) (call $at (i32.const 144)))
  (func (export "__main_argc_argv") (param i32 i32) (result i32) unreachable)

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
    (call $host_exchange (call $at (i32.const 56)) (i32.const 6) (i32.const 0) (i32.const 0) (call $at (i32.const 128)))
    (i32.eqz (call $run (i32.load offset=128 (global.get $data)) (i32.const 0)))
    ;; The handles in libc's tables belong to the instance that booted.
    (call $reset_preopens))

  (func (export "serve")
    (if (i32.eqz (call $call (call $sys_get (call $at (i32.const 32))))) (then (call $print_error)))
    unreachable))
