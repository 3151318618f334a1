/* Everything that a suite needs from support/. */
#pragma once

#include "case.h"
#include "check.h"
#include "pair.h"
#include "path.h"
#include "process.h"
#include "random.h"
#include "stream.h"
#include "unseen.h"
