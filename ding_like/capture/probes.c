/* `all_hold_in_python` of probes.py. A small network acts in less time than that takes. */
#include <Python.h>

static PyObject *dict_get, *length, *referents;

/* A list, and how many of its items have been met in order. */
typedef struct {
    PyObject *list;
    Py_ssize_t met;
} Walk;

static int is_not_next(PyObject *item, void *state) {
    Walk *walk = state;
    return walk->met == PyList_GET_SIZE(walk->list) || PyList_GET_ITEM(walk->list, walk->met++) != item;
}

/* This and the next return 1 or 0, or -1 after an error. */
static int is_same(PyObject *now, PyObject *then) {
    if (now == then || Py_TYPE(now) != Py_TYPE(then)) return now == then;
    if (PyList_CheckExact(now)) {
        Walk walk = {then, 0};
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(now); i++)
            if (is_not_next(PyList_GET_ITEM(now, i), &walk)) return 0;
        return walk.met == PyList_GET_SIZE(then);
    }
    return PyLong_CheckExact(now) || PyUnicode_CheckExact(now) ? PyObject_RichCompareBool(now, then, Py_EQ) : 0;
}

/* The commonest functions are not called: what they would give is read in place. */
static int holds(PyObject *read, PyObject *owner, PyObject *key, PyObject *then) {
    Walk walk = {then, 0};
    if (read == dict_get && PyDict_GetItemWithError(owner, key) == then) return 1;
    if (read == length && PyDict_CheckExact(owner)) return PyDict_GET_SIZE(owner) == PyLong_AsSsize_t(then);
    if (read == (PyObject *)&PyType_Type) return (PyObject *)Py_TYPE(owner) == then;
    if (read == referents && PyObject_IS_GC(owner))
        return !Py_TYPE(owner)->tp_traverse(owner, is_not_next, &walk) && walk.met == PyList_GET_SIZE(then);
    if (read == (PyObject *)&PyList_Type && Py_TYPE(owner)->tp_iter == PyDict_Type.tp_iter) {
        PyObject *each;
        for (Py_ssize_t place = 0; PyDict_Next(owner, &place, &each, NULL);)
            if (is_not_next(each, &walk)) return 0;
        return walk.met == PyList_GET_SIZE(then);
    }
    PyObject *now = PyErr_Occurred() ? NULL : PyObject_Vectorcall(read, (PyObject *[]){owner, key}, key ? 2 : 1, NULL);
    int result = now ? is_same(now, then) : -1;
    Py_XDECREF(now);
    return result;
}

static PyObject *all_hold(PyObject *module, PyObject *probes) {
    for (Py_ssize_t number = 0; number < PyList_GET_SIZE(probes); number++) {
        PyObject **probe = &PyTuple_GET_ITEM(PyList_GET_ITEM(probes, number), 0);
        for (Py_ssize_t i = 0; i < PyList_GET_SIZE(probe[1]); i++) {
            PyObject *key = PyList_GET_SIZE(probe[2]) ? PyList_GET_ITEM(probe[2], i) : NULL;
            int result = holds(probe[0], PyList_GET_ITEM(probe[1], i), key, PyList_GET_ITEM(probe[3], i));
            if (result < 1) return result ? NULL : Py_NewRef(Py_False);
        }
    }
    Py_RETURN_TRUE;
}

static PyObject *imported(const char *module_name, const char *name) {
    PyObject *module = PyImport_ImportModule(module_name), *found = module ? PyObject_GetAttrString(module, name) : NULL;
    Py_XDECREF(module);
    return found;
}

PyMODINIT_FUNC PyInit__probes(void) {
    static PyMethodDef functions[] = {{"all_hold", all_hold, METH_O, NULL}, {NULL}};
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_probes", NULL, -1, functions};
    int found = (dict_get = PyObject_GetAttrString((PyObject *)&PyDict_Type, "get")) &&
                (length = imported("builtins", "len")) && (referents = imported("gc", "get_referents"));
    return found ? PyModule_Create(&module) : NULL;
}
