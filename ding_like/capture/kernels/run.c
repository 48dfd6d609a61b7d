/* What library.py calls. */
#include "kernels.h"

/* Returns 1 if an index was out of range. */
EXPORTED int run(const Instruction *program, count length, count threads) {
    for (const Instruction *op = program; op < program + length; op++) {
        int failed = op->code == OP_product ? run_pieces(product, op, pieces_of_product(op, threads), threads)
                                            : run_pieces(elementwise, op, pieces_of_elementwise(op), threads);
        if (failed) return 1;
    }
    return 0;
}

#define AS_NAME(name, formula) #name " "
EXPORTED const char *names(void) { return MAPS(AS_NAME) OTHERS(AS_NAME); }

/* setup.py passes the sources' checksum, by which an outdated build is known. */
EXPORTED uint32_t source_checksum(void) { return SOURCE_CHECKSUM; }
