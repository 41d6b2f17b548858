#pragma once

#include "calls.h"

constexpr size_t MiB = 1 << 20;

// collectives.cpp
void everyShape(Job& job);
void eachOnce(Job& job);
void otherReductions(Job& job);
void preMultipliedSums(Job& job);
void allToAllInPlace(Job& job);
void mixedGroups(Job& job);
void anyStream(Job& job);
void graphs(Job& job);
void registeredBuffers(Job& job);

// communicators.cpp
void everyInit(Job& job);
void grow(Job& job);
void splitAndShrink(Job& job);
void nonBlocking(Job& job);
void initBesideAReceive(Job& job);
void resetWithoutDestroy(Job& job);

// failures.cpp
void abortStuckCall(Job& job);
void missingRank(Job& job);
void ranksThatDisagree(Job& job);
void sharingChild(Job& job);

// reproducible.cpp
void reproducibleSums(Job& job);
void refusalWithoutPeerAccess(Job& job);

// Runs `work` while each rank has its `preMulSum`.
void withPreMulSum(Job& job, const Comm& comm, ncclScalarResidence_t residence, const std::function<void()>& work);
