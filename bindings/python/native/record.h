#pragma once

// clang-format off: structmember.h needs Python.h.
#include <Python.h>
#include <structmember.h>
// clang-format on

#include <array>
#include <utility>

#include "bindings/python/native/later_abi.h"
#include "bindings/python/native/python.h"

// A record is a struct that C++ reads directly, and that Python sees as a base class. It starts
// with a `PyObject`, is zeroed when it is made, and lists its members in `members()`. If it has
// `before_clear()`, that runs before its references are dropped.
namespace roundel::python {

/// A `T_OBJECT` member of a record. Python reads a null one as None.
struct Slot {
  [[nodiscard]] bool is_set() const { return object != nullptr && object != Py_None; }
  [[nodiscard]] PyObject* get() const { return object != nullptr ? object : Py_None; }
  /// Drops the old object last, because that may run Python code.
  void set(Ref value) { Py_XDECREF(std::exchange(object, value.release())); }

  PyObject* object;
};

template <typename Record>
Record& to_record(PyObject* object, const Ref& type) {
  if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.get())) == 0) {
    PyErr_Format(PyExc_TypeError, "expected a %R, not %.200R", type.get(), object);
    throw PythonError();
  }
  return *reinterpret_cast<Record*>(object);
}

template <typename Record>
class RecordType {
 public:
  static Ref make(const char* name, PyType_Slot own_slot = {}) {
    std::array slots{PyType_Slot{Py_tp_traverse, reinterpret_cast<void*>(&traverse)},
                     PyType_Slot{Py_tp_clear, reinterpret_cast<void*>(&clear)},
                     PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(&deallocate)},
                     PyType_Slot{Py_tp_members, Record::members().data()},
                     own_slot,
                     PyType_Slot{}};
    PyType_Spec spec{.name = name,
                     .basicsize = sizeof(Record),
                     .itemsize = 0,
                     .flags = Py_TPFLAGS_BASETYPE | later_abi::kImmutableType | Py_TPFLAGS_HAVE_GC,
                     .slots = slots.data()};
    return own(PyType_FromSpec(&spec));
  }

 private:
  static Slot& slot(PyObject* self, const PyMemberDef& member) {
    return *reinterpret_cast<Slot*>(reinterpret_cast<char*>(self) + member.offset);
  }

  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    for (const PyMemberDef& member : Record::members()) {
      if (member.type == T_OBJECT) Py_VISIT(slot(self, member).object);
    }
    return 0;
  }

  static int clear(PyObject* self) {
    if constexpr (requires { &Record::before_clear; }) {
      reinterpret_cast<Record*>(self)->before_clear();
    }
    for (const PyMemberDef& member : Record::members()) {
      if (member.type == T_OBJECT) slot(self, member).set(nullptr);
    }
    return 0;
  }

  static void deallocate(PyObject* self) {
    PyObject_GC_UnTrack(self);
    clear(self);
    const Ref type(reinterpret_cast<PyObject*>(Py_TYPE(self)));
    PyObject_GC_Del(self);
  }
};

}  // namespace roundel::python
